#pragma once

#include <anygemm/vec.hpp>

namespace anygemm {

// Adds four products of a uint8 and an int8 to each sum.
struct DotQuads {
  static constexpr int kPacking = 4;

  template <int N>
  AG_DEVICE static Vec<i32, N> apply(u32 a, const Vec<u32, N>& b, Vec<i32, N> sums) {
    for (u32 shift = 0; shift < 32; shift += 8)
      sums = sums + (c_cast<i32>(b << (24 - shift)) >> 24) * i32(a >> shift & 0xff);
    return sums;
  }
};

}  // namespace anygemm
