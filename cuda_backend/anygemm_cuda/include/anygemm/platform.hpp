// What the portable headers need from a device, in CUDA.
#pragma once

#include <anygemm/vec.hpp>

#include "cuda/atomics.hpp"

namespace anygemm {

struct Group {
  AG_DEVICE u32 id() const { return blockIdx.x; }
  AG_DEVICE u32 count() const { return gridDim.x; }
  AG_DEVICE u32 item() const { return threadIdx.x; }
  AG_DEVICE void barrier() const { __syncthreads(); }

  AG_DEVICE void* memory() const {
    extern __shared__ __align__(1024) char dynamic_memory[];
    return dynamic_memory;
  }

  AG_DEVICE static void* global_pointer(u64 address) { return __cvta_global_to_generic(address); }

  // From SM90 on a kernel may start while the one before it drains. It must call this before it touches
  // memory.
  AG_DEVICE void await_inputs() const {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;");
#endif
  }
};

template <class T>
AG_DEVICE T native_opaque(Vec<T, 1> x) {
  if constexpr (sizeof(T) == 8) {
    asm volatile("" : "+l"(x.lanes[0]));
  } else {
    asm volatile("" : "+r"(x.lanes[0]));
  }
  return x[0];
}

// The same address. Where a partial store shares it, NVRTC forgets its alignment, and splits the whole store.
template <class T, int N>
AG_DEVICE T* native_store_address(T* address, const Vec<T, N>&) {
  i64 zero = 0;
  asm("" : "+l"(zero));
  return reinterpret_cast<T*>(reinterpret_cast<char*>(address) + zero);
}

// The compiler would take two instructions, as one has room for only one constant.
template <int N>
AG_DEVICE Vec<u32, N> native_masked_and_flipped(Vec<u32, N> x, u32 mask, u32 flips) {
  AG_UNROLL
  for (int i = 0; i < N; ++i)
    asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(x.lanes[i]) : "r"(mask), "r"(flips));
  return x;
}

AG_DEVICE f32 native_sqrt(f32 x) { return sqrtf(x); }
AG_DEVICE f64 native_sqrt(f64 x) { return ::sqrt(x); }

template <int N>
AG_DEVICE Vec<f32, N> native_exp2(Vec<f32, N> x) {
  AG_UNROLL
  for (int i = 0; i < N; ++i) asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x.lanes[i]));
  return x;
}

template <int N>
AG_DEVICE Vec<f32, N> native_reciprocal(Vec<f32, N> x) {
  AG_UNROLL
  for (int i = 0; i < N; ++i) asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x.lanes[i]));
  return x;
}

template <int N>
AG_DEVICE Vec<f32, N> native_widen(const Vec<f16, N>& x) {
  Vec<f32, N> wide;
  AG_UNROLL
  for (int i = 0; i < N; ++i) asm("cvt.f32.f16 %0, %1;" : "=f"(wide.lanes[i]) : "h"(x[i]));
  return wide;
}

#if __CUDA_ARCH__ >= 890
template <class T, int N>
  requires kOneOf<T, e4m3, e5m2>
AG_DEVICE Vec<f32, N> native_widen(const Vec<T, N>& x) {
  Vec<f16, N> halves;
  AG_UNROLL
  for (int i = 0; i < N; ++i) {
    u32 pair;
    if constexpr (kSame<T, e4m3>) {
      asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(u16(x[i])));
    } else {
      pair = x[i] << 8;  // it is the upper half of an f16
    }
    halves.set(i, pair);
  }
  return native_widen(halves);
}
#endif

template <int N>
AG_DEVICE Vec<f32, N> native_fmin(const Vec<f32, N>& x, const Vec<f32, N>& y) {
  return lanewise<f32>([](f32 a, f32 b) { return fminf(a, b); }, x, y);
}

#if __CUDA_ARCH__ >= 800
// One instruction rounds two values.
template <int N, class To>
  requires kOneOf<To, f16, bf16>
AG_DEVICE Vec<To, N> native_narrow(const Vec<f32, N>& x, To) {
  Vec<To, N> narrow;
  AG_UNROLL
  for (int i = 0; i < N; i += 2) {
    const int next = least(i + 1, N - 1);
    u32 pair;
    if constexpr (kSame<To, f16>) {
      asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(x[next]), "f"(x[i]));
    } else {
      asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(x[next]), "f"(x[i]));
    }
    asm("mov.b32 {%0, %1}, %2;" : "=h"(narrow.lanes[i]), "=h"(narrow.lanes[next]) : "r"(pair));
  }
  return narrow;
}

// A sum that is rounded once has the same bits as one that is rounded to f32 first, as f32 is over twice as
// precise. SM80 adds bf16 only as part of a multiply-add.
template <class T, int N>
  requires(kOneOf<T, f16, bf16> && N % 2 == 0)
AG_DEVICE Vec<T, N> native_add(const Vec<T, N>& x, const Vec<T, N>& y) {
  auto sums = __builtin_bit_cast(Vec<u32, N / 2>, x);
  const auto terms = __builtin_bit_cast(Vec<u32, N / 2>, y);
  AG_UNROLL
  for (int i = 0; i < N / 2; ++i) {
    if constexpr (kSame<T, f16>) {
      asm("add.rn.f16x2 %0, %0, %1;" : "+r"(sums.lanes[i]) : "r"(terms[i]));
    } else {
      asm("fma.rn.bf16x2 %0, %0, %2, %1;" : "+r"(sums.lanes[i]) : "r"(terms[i]), "r"(0x3f803f80));
    }
  }
  return __builtin_bit_cast(Vec<T, N>, sums);
}
#else
template <int N>
AG_DEVICE Vec<f16, N> native_narrow(const Vec<f32, N>& x, f16) {
  Vec<f16, N> narrow;
  AG_UNROLL
  for (int i = 0; i < N; ++i) asm("cvt.rn.f16.f32 %0, %1;" : "=h"(narrow.lanes[i]) : "f"(x[i]));
  return narrow;
}
#endif

}  // namespace anygemm
