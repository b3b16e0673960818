// What the portable headers need from a device, on an AMD GPU. It uses only Clang's builtins, and no header
// of HIP's.
#pragma once

#include <anygemm/vec.hpp>

namespace anygemm {

struct Group {
  AG_DEVICE u32 id() const { return __builtin_amdgcn_workgroup_id_x(); }
  AG_DEVICE u32 count() const { return __builtin_amdgcn_grid_size_x() / __builtin_amdgcn_workgroup_size_x(); }
  AG_DEVICE u32 item() const { return __builtin_amdgcn_workitem_id_x(); }
  AG_DEVICE void await_inputs() const {}  // a kernel starts only when the one before it has ended

  AG_DEVICE void barrier() const {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
    __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
  }

  AG_DEVICE void* memory() const {
    extern __attribute__((shared, aligned(16))) char dynamic_memory[];
    return dynamic_memory;
  }

  // Through a plain pointer, every load would have to ask whether it is for work-group memory.
  AG_DEVICE static void* global_pointer(u64 address) {
    return (void*)reinterpret_cast<__attribute__((address_space(1))) void*>(address);
  }
};

template <class T>
AG_DEVICE T native_opaque(Vec<T, 1> x) {
  asm volatile("" : "+v"(x.lanes[0]));
  return x[0];
}

AG_DEVICE f32 native_sqrt(f32 x) { return __builtin_sqrtf(x); }
AG_DEVICE f64 native_sqrt(f64 x) { return __builtin_sqrt(x); }

template <int N>
AG_DEVICE Vec<f32, N> native_widen(const Vec<f16, N>& x) {
  return c_cast<f32>(bit_cast<_Float16>(x));
}

template <int N>
AG_DEVICE Vec<f16, N> native_narrow(const Vec<f32, N>& x, f16) {
  return bit_cast<f16>(c_cast<_Float16>(x));
}

template <class T, int N, int kAligned>
AG_DEVICE void atomic_add(T* address, const Vec<T, N>& values, Constant<kAligned>) {
  AG_UNROLL
  for (int i = 0; i < N; ++i)
    __hip_atomic_fetch_add(address + i, values[i], __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

}  // namespace anygemm
