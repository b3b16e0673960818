// NVIDIA's mma.sync instructions.
#pragma once

#include "../kernel.hpp"

namespace anygemm::nvidia {

// Runs `form` for the one of the four mixes of signedness that A and B are.
#define AG_EACH_SIGNEDNESS(form, shape)              \
  if constexpr (kSame<A, i8> && kSame<B, i8>) {      \
    form(shape ".row.col.s32.s8.s8.s32", "+r", "r"); \
  } else if constexpr (kSame<A, i8>) {               \
    form(shape ".row.col.s32.s8.u8.s32", "+r", "r"); \
  } else if constexpr (kSame<B, i8>) {               \
    form(shape ".row.col.s32.u8.s8.s32", "+r", "r"); \
  } else {                                           \
    form(shape ".row.col.s32.u8.u8.s32", "+r", "r"); \
  }
#define AG_MMA_8X8(instruction, sum, word)                               \
  asm("mma.sync.aligned." instruction " {%0, %1}, {%2}, {%3}, {%0, %1};" \
      : sum(d[0]), sum(d[1])                                             \
      : word(a), word(b))
#define AG_MMA_16X8(instruction, sum, word)                                                              \
  asm("mma.sync.aligned." instruction " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : sum(d[0]), sum(d[1]), sum(d[2]), sum(d[3])                                                       \
      : word(a[0]), word(a[1]), word(a[2]), word(a[3]), word(b[0]), word(b[1]))

// d (8 x 8) += a (8 x 4 words) times b (8 x 4 words). A word is 32 bits of packed elements, or one double.
template <class A, class B, class Acc, class Word>
AG_DEVICE void mma_8x8(Acc* d, Word a, Word b) {
  if constexpr (kSame<A, f64>) {
    AG_MMA_8X8("m8n8k4.row.col.f64.f64.f64.f64", "+d", "d");
  } else {
    AG_EACH_SIGNEDNESS(AG_MMA_8X8, "m8n8k16")
  }
}

// d (16 x 8) += a (16 x 8 words) times b (8 x 8 words). It takes an f32 as a tf32.
template <class A, class B, class Acc, class Word>
AG_DEVICE void mma_16x8(Acc* d, const Word* a, const Word* b) {
  if constexpr (kSame<A, f16>) {
    AG_MMA_16X8("m16n8k16.row.col.f32.f16.f16.f32", "+f", "r");
  } else if constexpr (kSame<A, bf16>) {
    AG_MMA_16X8("m16n8k16.row.col.f32.bf16.bf16.f32", "+f", "r");
  } else if constexpr (kSame<A, f32>) {
    AG_MMA_16X8("m16n8k8.row.col.f32.tf32.tf32.f32", "+f", "r");
  } else if constexpr (!kSame<A, f64>) {
    AG_EACH_SIGNEDNESS(AG_MMA_16X8, "m16n8k32")
  } else {
#if __CUDA_ARCH__ >= 900
    AG_MMA_16X8("m16n8k8.row.col.f64.f64.f64.f64", "+d", "d");
#else
    AG_UNROLL
    for (int i = 0; i < 4; ++i) mma_8x8<A, B>(d + i % 2 * 2, a[i], b[i / 2]);
#endif
  }
}
#undef AG_MMA_16X8
#undef AG_MMA_8X8
#undef AG_EACH_SIGNEDNESS

// The matrix units ignore an f32's last 13 bits. Rounding first keeps that error from adding up.
AG_DEVICE u32 round_to_tf32(u32 bits) {
  u32 rounded;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(__builtin_bit_cast(f32, bits)));
  return rounded;
}

// From SM80 on.
template <class A, class B>
struct Mma {
  template <class Word, class Sums>
  AG_DEVICE static Sums apply(const Group&, Vec<Word, 4> a, Vec<Word, 2> b, Sums sums) {
    if constexpr (kSame<A, f32>) {
      a = lanewise<u32>([](u32 bits) { return round_to_tf32(bits); }, a);
      b = lanewise<u32>([](u32 bits) { return round_to_tf32(bits); }, b);
    }
    mma_16x8<A, B>(sums.lanes, a.lanes, b.lanes);
    return sums;
  }
};

template <class A, class B>
struct TuringMma {
  AG_DEVICE static Vec<f32, 4> apply(const Group&, Vec<u32, 2> a, Vec<u32, 1> b, Vec<f32, 4> d) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(d.lanes[0]), "+f"(d.lanes[1]), "+f"(d.lanes[2]), "+f"(d.lanes[3])
        : "r"(a[0]), "r"(a[1]), "r"(b[0]));
    return d;
  }

  AG_DEVICE static Vec<i32, 2> apply(const Group&, Vec<u32, 1> a, Vec<u32, 1> b, Vec<i32, 2> d) {
    mma_8x8<A, B>(d.lanes, a[0], b[0]);
    return d;
  }
};

// Four separate products of 8 x 8 x 4, each by eight of the lanes.
template <class A, class B>
struct VoltaMma {
  AG_DEVICE static Vec<f32, 8> apply(const Group&, Vec<u32, 2> a, Vec<u32, 2> b, Vec<f32, 8> sums) {
    f32* const d = sums.lanes;
    asm("mma.sync.aligned.m8n8k4.row.col.f32.f16.f16.f32 {%0, %1, %2, %3, %4, %5, %6, %7}, {%8, %9}, "
        "{%10, %11}, {%0, %1, %2, %3, %4, %5, %6, %7};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]), "+f"(d[7])
        : "r"(a[0]), "r"(a[1]), "r"(b[0]), "r"(b[1]));
    return sums;
  }
};

}  // namespace anygemm::nvidia
