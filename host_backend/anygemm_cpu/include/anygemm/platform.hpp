// What the portable headers need from a device, on threads.
#pragma once

#include <anygemm/group.hpp>
#include <anygemm/vec.hpp>

#define AG_PREFETCH(level, address) __builtin_prefetch(address, 0, 3 - level)

namespace anygemm {

AG_DEVICE f32 native_sqrt(f32 x) { return __builtin_sqrtf(x); }
AG_DEVICE f64 native_sqrt(f64 x) { return __builtin_sqrt(x); }

// Has the value computed, in a register, before any later load.
template <class T, int N>
  requires(kSimd<N> && sizeof(T) * N <= __BIGGEST_ALIGNMENT__)
AG_DEVICE void native_settle(const Vec<T, N>& x) {
#if defined(__x86_64__)
  asm volatile("" : : "v"(x.lanes) : "memory");
#elif defined(__aarch64__)
  asm volatile("" : : "w"(x.lanes) : "memory");
#endif
}

#ifndef __clang__
// Each lane takes the entry that its index names, modulo N.
template <int N>
  requires(kSimd<N> && 4 * N <= __BIGGEST_ALIGNMENT__)
AG_DEVICE Vec<f32, N> native_permute(const Vec<f32, N>& entries, const Vec<u32, N>& indices) {
  Vec<f32, N> found;
  found.lanes = __builtin_shuffle(entries.lanes, indices.lanes);
  return found;
}
#endif

AG_DEVICE void native_atomic_store(u32& place, u32 value) {
  __atomic_store_n(&place, value, __ATOMIC_RELAXED);
}

template <class T, int N, int kAligned>
AG_DEVICE void atomic_add(T* address, const Vec<T, N>& values, Constant<kAligned>) {
  for (int i = 0; i < N; ++i) {
    T seen, sum;
    __atomic_load(address + i, &seen, __ATOMIC_RELAXED);
    do {
      sum = (Vec<T, 1>(seen) + values[i])[0];
    } while (!__atomic_compare_exchange(address + i, &seen, &sum, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED));
  }
}

}  // namespace anygemm
