// An instruction that adds two products of bf16 to each f32 sum. A vendor would put an intrinsic in `apply`.
#pragma once

#include <anygemm/vec.hpp>

namespace anygemm {

struct DotPairs {
  static constexpr int kPacking = 2;

  // `a` is a word from one row of A. Each lane of `b` is a word from one column of B, at the same place in K.
  template <int N>
  AG_DEVICE static Vec<f32, N> apply(u32 a, const Vec<u32, N>& b, const Vec<f32, N>& sums) {
    const Vec<u32, N> every_a(a);
    const Vec<f32, N> halfway = multiply_add(first(every_a), first(b), sums);
    return multiply_add(second(every_a), second(b), halfway);
  }

  // A word's first element is in its low bits, and a bf16 is the high half of an f32.
  template <int N>
  AG_DEVICE static Vec<f32, N> first(const Vec<u32, N>& words) {
    return bit_cast<f32>(words << 16u);
  }
  template <int N>
  AG_DEVICE static Vec<f32, N> second(const Vec<u32, N>& words) {
    return bit_cast<f32>(words & 0xffff0000u);
  }
};

}  // namespace anygemm
