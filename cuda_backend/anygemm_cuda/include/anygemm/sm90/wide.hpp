// The atom for f32, f64 and complex numbers. SM90's f64 matrix units are as fast as its plain f32 arithmetic,
// and need far fewer instructions and reads to be kept busy. So f32 is widened too, and rounded once at the
// end. A complex product is four real ones.
#pragma once

#include <anygemm/atoms/nvidia.hpp>

#include "ptx.hpp"

namespace anygemm::sm90 {

// In a tile of under 64 rows, several warps have the same rows, and each takes a part of every slab.
template <class Config>
struct WideAtom {
  using Acc = typename Config::Accumulator;
  using Sum = If<kIsComplex<Acc>, c128, f64>;
  static constexpr int kStrips = ceil_div(Config::kBlockM, 64), kCount = Config::kTileN / 2;
  static constexpr int kWarpsDown = least(4, Config::kBlockM / 16), kDepth = Config::kTileK / 4 * kWarpsDown;
  static constexpr bool kOverlapsSlabs = false, kReadsStages = true;

  Sum acc[kStrips][kCount] = {};

  template <class StageA, class StageB>
  AG_DEVICE void multiply(const StageA& a, const StageB& b, u32 row, bool) {
    const u32 warp = threadIdx.x / 32 % 4, own_row = row + warp % kWarpsDown * 16;
    const u32 first = warp / kWarpsDown * kDepth;
    AG_UNROLL
    for (int k = 0; k < kDepth; k += 8) {
      Sum of_a[kStrips][4];
      AG_UNROLL
      for (int i = 0; i < 4 * kStrips; ++i)
        of_a[i / 4][i % 4] = read(a, own_row + i / 4 * 64 + i % 2 * 8, first, k + i / 2 % 2 * 4);
      AG_UNROLL
      for (int col = 0; col < Config::kTileN; col += 8) {
        const Sum of_b[2] = {read(b, col, first, k), read(b, col, first, k + 4)};
        AG_UNROLL
        for (int strip = 0; strip < kStrips; ++strip) add_product(acc[strip] + col / 2, of_a[strip], of_b);
      }
    }
  }

  AG_DEVICE void finish() {}

  AG_DEVICE auto& results() {
    AG_UNROLL
    for (int i = 0; i < kStrips * kCount; ++i) {
      const Sum sum = acc[i / kCount][i % kCount];
      if constexpr (kSame<Acc, c64>) {
        rounded_[i / kCount][i % kCount] = {f32(sum.re), f32(sum.im)};
      } else {
        rounded_[i / kCount][i % kCount] = sum;
      }
    }
    return rounded_;
  }

 private:
  // Which k a lane reads in place of `k` + lane % 4. The order is free as long as A and B agree, and this one
  // has no bank conflicts in either layout.
  AG_DEVICE static u32 shuffled(int k) {
    const u32 quad = lane_index() % 4, turn = k / 4;
    if constexpr (sizeof(Acc) == 4) return k / 8 * 8 + (2 * quad + (quad + quad / 2 + turn) % 2);
    if constexpr (sizeof(Acc) == 8) return k / 16 * 16 + quad / 2 * 8 + (quad ^ turn % 4) * 2 + quad % 2;
    return k / 8 * 8 + 2 * quad + turn % 2;
  }

  // A lane's element of eight rows by four of K. `rows` is a multiple of 8, and `first` of 16.
  template <class Stage>
  AG_DEVICE static Sum read(const Stage& stage, u32 rows, u32 first, int k) {
    const u32 row = lane_index() / 4;
    const u32 offset = Stage::kAlongK
                           ? Stage::offset(row, first + shuffled(k)) + Stage::plain_offset(rows, 0)
                           : Stage::offset(shuffled(k), rows + row) + Stage::plain_offset(first, 0);
    const Acc value = *reinterpret_cast<const Acc*>(stage.bytes + offset);
    if constexpr (kIsComplex<Acc>) {
      return {value.re, value.im};
    } else {
      return value;
    }
  }

  AG_DEVICE static void add_product(f64* sums, const f64 (&a)[4], const f64 (&b)[2]) {
    nvidia::mma_16x8<f64, f64>(sums, a, b);
  }

  AG_DEVICE static void add_product(c128* sums, const c128 (&a)[4], const c128 (&b)[2]) {
    f64 re[4], im[4], a_re[4], a_im[4];
    AG_UNROLL
    for (int i = 0; i < 4; ++i) re[i] = sums[i].re, im[i] = sums[i].im, a_re[i] = a[i].re, a_im[i] = a[i].im;
    add_product(re, a_re, {b[0].re, b[1].re});
    add_product(im, a_re, {b[0].im, b[1].im});
    add_product(re, a_im, {-b[0].im, -b[1].im});
    add_product(im, a_im, {b[0].re, b[1].re});
    AG_UNROLL
    for (int i = 0; i < 4; ++i) sums[i] = {re[i], im[i]};
  }

  Acc rounded_[kStrips][kCount];
};

}  // namespace anygemm::sm90
