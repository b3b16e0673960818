// Additions to global memory that return nothing, as wide as the alignment and the GPU allow.
#pragma once

#include <anygemm/vec.hpp>

namespace anygemm {
namespace detail {

#define AG_REDUCE(type, operands, ...) \
  asm volatile("red.global.add." type " [%0], " operands ";" ::"l"(address), __VA_ARGS__)
#define AG_REDUCE_HALVES(before, after, operands, ...)     \
  if constexpr (kSame<T, f16>) {                           \
    AG_REDUCE(before "f16" after, operands, __VA_ARGS__);  \
  } else {                                                 \
    AG_REDUCE(before "bf16" after, operands, __VA_ARGS__); \
  }

template <class T, int N>
AG_DEVICE void reduce(T* address, const Vec<T, N>& x) {
  if constexpr (sizeof(T) == 2 && N == 8) {
    const auto pairs = __builtin_bit_cast(Vec<u32, 4>, x);
    AG_REDUCE_HALVES("noftz.v4.", "x2", "{%1, %2, %3, %4}", "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]),
                     "r"(pairs[3]))
  } else if constexpr (sizeof(T) == 2 && N == 2) {
    AG_REDUCE_HALVES("noftz.", "x2", "%1", "r"(__builtin_bit_cast(u32, x)))
  } else if constexpr (sizeof(T) == 2) {
    AG_REDUCE_HALVES("noftz.", "", "%1", "h"(x[0]))
  } else if constexpr (N == 4) {
    AG_REDUCE("v4.f32", "{%1, %2, %3, %4}", "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]));
  } else if constexpr (N == 2) {
    AG_REDUCE("v2.f32", "{%1, %2}", "f"(x[0]), "f"(x[1]));
  } else if constexpr (kSame<T, f32>) {
    AG_REDUCE("f32", "%1", "f"(x[0]));
  } else if constexpr (kSame<T, f64>) {
    AG_REDUCE("f64", "%1", "d"(x[0]));
  } else {
    AG_REDUCE("u32", "%1", "r"(x[0]));
  }
}
#undef AG_REDUCE_HALVES
#undef AG_REDUCE

template <class T>
AG_DEVICE constexpr int reduction_width(int aligned) {
  constexpr bool kHasVectors = __CUDA_ARCH__ >= 900;
  if (sizeof(T) == 2) return kHasVectors && aligned >= 8 ? 8 : least(aligned, 2);
  return kHasVectors && kSame<T, f32> ? least(aligned, 4) : 1;
}

}  // namespace detail

template <class T, int N, int kAligned>
AG_DEVICE void atomic_add(T* address, const Vec<T, N>& values, Constant<kAligned>) {
  constexpr int kWidth = detail::reduction_width<T>(kAligned);
  AG_UNROLL
  for (int first = 0; first < N; first += kWidth)
    detail::reduce(address + first, slice<kWidth>(values, first));
}

}  // namespace anygemm
