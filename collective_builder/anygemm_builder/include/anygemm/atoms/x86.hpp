// The dot-product instructions of x86, for `VectorAtom` and `DotAtom`. Each lane of `a` and of `b` is a word.
#pragma once

#include "../universal/cpu_shape.hpp"

#ifdef __SYCL_DEVICE_ONLY__  // whose compiler accepts no other name for a vector register
#define AG_VECTOR "vr"
#else
#define AG_VECTOR "v"
#endif

namespace anygemm::x86 {

// Pairs of int16. The only sum that overflows, of two (-32768)^2, wraps as the accumulator does.
struct Pairs {
  static constexpr int kPacking = 2;

  template <int N>
  AG_DEVICE static Vec<i32, N> apply(const Like<u32, N>& a, const Vec<u32, N>& b, Vec<i32, N> sums) {
    Vec<i32, N> products;
    asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
        : "+" AG_VECTOR(sums.lanes), "=&" AG_VECTOR(products.lanes)
        : AG_VECTOR(a.lanes), AG_VECTOR(b.lanes));
    return sums;
  }
};

// Quads of 8-bit integers. The instruction takes one unsigned and one signed operand, and does not saturate.
template <class A, class B>
struct Quads {
  static constexpr int kPacking = 4;
  static constexpr u32 kFlip = kSame<A, B> ? 0x80808080 : 0;

  template <int N>
  AG_DEVICE static Vec<i32, N> apply(const Like<u32, N>& a, const Vec<u32, N>& b, Vec<i32, N> sums) {
    const auto as_unsigned = kIsSigned<B> ? a.lanes : b.lanes, as_signed = kIsSigned<B> ? b.lanes : a.lanes;
    if constexpr (N == 16) {
      asm("vpdpbusd %2, %1, %0" : "+" AG_VECTOR(sums.lanes) : AG_VECTOR(as_unsigned), AG_VECTOR(as_signed));
    } else {  // AVX-VNNI has an encoding of its own
      asm("%{vex%} vpdpbusd %2, %1, %0"
          : "+" AG_VECTOR(sums.lanes)
          : AG_VECTOR(as_unsigned), AG_VECTOR(as_signed));
    }
    return sums;
  }
};

// Quads of signed bytes by quads of 4-bit codes, for `BlockAtom`. A lane holds two 16-bit sums, which have
// room for eight steps. `vpmaddubsw` saturates, but never with codes so small.
struct Nibbles {
  template <int N>
  AG_DEVICE static Vec<i32, N> apply(const Like<u32, N>& a, const Vec<u32, N>& b, Vec<i32, N> sums) {
    Vec<i32, N> products;
    asm("vpmaddubsw %2, %3, %1\n\tvpaddw %1, %0, %0"
        : "+" AG_VECTOR(sums.lanes), "=&" AG_VECTOR(products.lanes)
        : AG_VECTOR(a.lanes), AG_VECTOR(b.lanes));
    return sums;
  }

  template <int N>
  AG_DEVICE static Vec<i32, N> total(Vec<i32, N> sums) {
    asm("vpmaddwd %1, %0, %0" : "+" AG_VECTOR(sums.lanes) : AG_VECTOR(Vec<i32, N>(0x10001).lanes));
    return sums;
  }
};

// Pairs of bf16. Subnormal operands and sums count as zero.
struct Bf16Pairs {
  static constexpr int kPacking = 2;

  template <int N>
  AG_DEVICE static Vec<f32, N> apply(const Like<u32, N>& a, const Vec<u32, N>& b, Vec<f32, N> sums) {
    asm("vdpbf16ps %2, %1, %0" : "+" AG_VECTOR(sums.lanes) : AG_VECTOR(a.lanes), AG_VECTOR(b.lanes));
    return sums;
  }
};

}  // namespace anygemm::x86
