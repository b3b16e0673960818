// The dot-product and matrix instructions of 64-bit Arm.
#pragma once

#include "../universal/cpu_shape.hpp"

namespace anygemm::arm {

// Quads of 8-bit integers, for `VectorAtom` and `DotAtom`. Both operands must have B's signedness.
template <class A, class B>
struct Quads {
  static constexpr int kPacking = 4;
  static constexpr u32 kFlip = kSame<A, B> ? 0 : 0x80808080;
  static constexpr bool kSignedB = kIsSigned<B>;

  AG_DEVICE static Vec<i32, 4> apply(const Vec<u32, 4>& a, const Vec<u32, 4>& b, Vec<i32, 4> sums) {
    if constexpr (kIsSigned<B>) {
      asm("sdot %0.4s, %1.16b, %2.16b" : "+w"(sums.lanes) : "w"(a.lanes), "w"(b.lanes));
    } else {
      asm("udot %0.4s, %1.16b, %2.16b" : "+w"(sums.lanes) : "w"(a.lanes), "w"(b.lanes));
    }
    return sums;
  }
};

// One instruction takes an 8-byte word from each of two rows of A and of B, and adds to 2x2 sums.
template <class Config, class A, class B>
class MatrixAtom : public universal::TileInMemory<Config> {
  using Base = universal::TileInMemory<Config>;
  using Sums = Vec<typename Config::Accumulator, 4>;
  static constexpr int kDown = Config::kBlockM / 2, kAcross = Config::kBlockN / 2;
  // Only unsigned times signed has an instruction. With the operands swapped, it transposes its sums.
  static constexpr bool kSwapped = kSame<A, i8> && kSame<B, u8>;

 public:
  using Base::Base;

  template <class StageA, class StageB, class Outlet = universal::NoOutlet>
  AG_DEVICE void accumulate(const StageA& stage_a, const StageB& stage_b, int depth, Outlet outlet = {}) {
    const int words = ceil_div<int>(depth, 8 / sizeof(A));
    this->each_stretch(stage_a, stage_b, outlet, [&](const auto a, auto stretch, auto& ahead) AG_INLINE {
      this->each_block(stage_b, stretch, [&](const auto b, int col) AG_INLINE {
        add_block(a, b, words, stretch.row, col, ahead);
      });
    });
  }

 private:
  template <class PanelA, class PanelB>
  AG_DEVICE void add_block(const PanelA& a, const PanelB& b, int words, int row, int col,
                           universal::Lookaheads& ahead) const {
    Sums sums[kDown][kAcross];
    universal::each_sum<kDown, kAcross>([&](int i, int j) AG_INLINE { sums[i][j] = Sums(0); });
    AG_NO_UNROLL
    for (int k = 0; k < words; ++k) {
      if (k % 16 == 0) ahead.step();
      universal::each_sum<kDown, kAcross>([&](int i, int j) AG_INLINE {
        Vec<u64, 2> two_rows;
        two_rows.lanes = decltype(two_rows.lanes){a.element(2 * i, k), a.element(2 * i + 1, k)};
        multiply(two_rows, b.template across<2>(2 * j, k), sums[i][j]);
      });
    }
    // Two neighbouring 2x2 squares make a vector of each of their rows.
    universal::each_sum<kDown, kAcross / 2>([&](int i, int j) AG_INLINE {
      constexpr int kRight = kSwapped ? 2 : 1, kBelow = 3 - kRight;
      const auto left = sums[i][2 * j].lanes, right = sums[i][2 * j + 1].lanes;
      Sums upper, lower;
      upper.lanes = __builtin_shufflevector(left, right, 0, kRight, 4, 4 + kRight);
      lower.lanes = __builtin_shufflevector(left, right, kBelow, 3, 4 + kBelow, 7);
      this->add(row + 2 * i, col + 4 * j, upper);
      this->add(row + 2 * i + 1, col + 4 * j, lower);
    });
  }

  AG_DEVICE static void multiply(const Vec<u64, 2>& a, const Vec<u64, 2>& b, Sums& sums) {
    if constexpr (kSame<A, bf16>) {
      asm("bfmmla %0.4s, %1.8h, %2.8h" : "+w"(sums.lanes) : "w"(a.lanes), "w"(b.lanes));
    } else if constexpr (kSwapped) {
      asm("usmmla %0.4s, %2.16b, %1.16b" : "+w"(sums.lanes) : "w"(a.lanes), "w"(b.lanes));
    } else if constexpr (!kSame<A, B>) {
      asm("usmmla %0.4s, %1.16b, %2.16b" : "+w"(sums.lanes) : "w"(a.lanes), "w"(b.lanes));
    } else if constexpr (kIsSigned<A>) {
      asm("smmla %0.4s, %1.16b, %2.16b" : "+w"(sums.lanes) : "w"(a.lanes), "w"(b.lanes));
    } else {
      asm("ummla %0.4s, %1.16b, %2.16b" : "+w"(sums.lanes) : "w"(a.lanes), "w"(b.lanes));
    }
  }
};

}  // namespace anygemm::arm
