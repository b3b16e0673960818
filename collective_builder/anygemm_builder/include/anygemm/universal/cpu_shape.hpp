// The universal mainloop's atoms for a group of one work-item with wide vectors. Each takes an instruction,
// such as those in atoms/.
#pragma once

#include "cpu_tile.hpp"

namespace anygemm::universal {

// An instruction that cannot take A's signedness has it staged with these bits flipped, which moves each
// element by 128. The product of a row of these very words is then too much in every sum.
template <class Instruction>
constexpr u32 kFlipOf = [] {
  if constexpr (requires { Instruction::kFlip; }) return Instruction::kFlip;
  return u32(0);
}();

// Keeps the compiler from moving later loads ahead of the instructions that give this sum. The sums fill
// nearly all the registers, so they would then spill.
template <class T, int N>
AG_DEVICE void settle(const Vec<T, N>& sum) {
  if constexpr (kIsComplex<T>) {
    settle(sum.re), settle(sum.im);
  } else if constexpr (requires { native_settle(sum); }) {
    native_settle(sum);
  }
}

template <int kRows, int kCols, class Visit>
AG_DEVICE void each_sum(Visit visit) {
  AG_UNROLL
  for (int i = 0; i < kRows * kCols; ++i) visit(i / kCols, i % kCols);
}

// Outer products: vectors across B's rows, times one word of A after another.
template <class Config, class Instruction = MultiplyAdd>
class VectorAtom : public TileInMemory<Config> {
  using Base = TileInMemory<Config>;
  static constexpr int kBlockM = Config::kBlockM, kBlockN = Config::kBlockN, kLanes = Config::kLanes;
  using typename Base::Acc;
  using Sum = Vec<Acc, kLanes>;
  static constexpr int kVectors = kBlockN / kLanes;
  static constexpr int kRound = 16;  // steps between prefetches
  static constexpr u32 kFlip = kFlipOf<Instruction>;

 public:
  struct Memory : Base::Memory {
    alignas(64) Acc starts[kFlip ? Config::kTileN : 1];  // what each column's sums start from
  };

  template <class Tile>
  AG_DEVICE VectorAtom(const Group& group, Memory& memory, const Tile& tile)
      : Base(group, memory, tile), starts_(memory.starts) {}

  template <class StageA, class StageB, class Outlet = NoOutlet>
  AG_DEVICE void accumulate(const StageA& stage_a, const StageB& stage_b, int depth, Outlet outlet = {}) {
    const int words = ceil_div(depth, Instruction::kPacking);
    if constexpr (kFlip) find_starts(stage_b, words);
    this->each_stretch(
        stage_a, stage_b, outlet, [&](const auto a, Stretch stretch, Lookaheads& ahead) AG_INLINE {
          this->each_block(stage_b, stretch, [&]<class PanelB>(const PanelB b, int col) AG_INLINE {
            const int first = greatest(stretch.first_col - col, 0),
                      end = least(stretch.end_col - col, kBlockN);
            constexpr bool kIsWhole = requires { requires !PanelB::kAtEdge; };
            if constexpr (!requires { requires PanelB::kAtEdge; }) {
              if (kIsWhole || kVectors == 1 || end - first > kBlockN - kLanes)
                return add_block<kVectors>(a, b, words, stretch.row, col, 0, ahead);
            }
            // Only part of this block is wanted, so it is taken one or two vectors at a time.
            int offset = first;
            if constexpr (kVectors > 2 && !requires { PanelB::kAtEdge; }) {
              AG_NO_UNROLL
              for (; offset + kLanes < end; offset += 2 * kLanes)
                add_block<2>(a, b, words, stretch.row, col, offset, ahead);
            }
            AG_NO_UNROLL
            for (; offset < end; offset += kLanes) add_block<1>(a, b, words, stretch.row, col, offset, ahead);
          });
        });
  }

 private:
  template <int kWidth, class PanelA, class PanelB>
  AG_DEVICE void add_block(const PanelA& a, const PanelB& b, int depth, int row, int col, int offset,
                           Lookaheads& ahead) const {
    Sum sums[kBlockM][kWidth];
    each_sum<kBlockM, kWidth>([&](int i, int j) AG_INLINE {
      sums[i][j] = kFlip ? load<kLanes>(starts_ + col + offset + j * kLanes) : zeros<Acc, kLanes>();
    });
    Acc* const corner = this->at(row, col + offset);
    const i64 pitch = this->pitch_;
    const Acc* unfetched = corner;
    const auto prefetch = [&](int k) AG_INLINE {
      const int left = depth - k;
      if (this->is_small_) return left;
      ahead.step();
      // Any sooner, and B's stream would push the tile's sums out of the first-level cache again.
      if (left > kRound && left <= 3 * kRound && depth > 6 * kRound) {
        AG_NO_UNROLL
        for (int i = 0; i < ceil_div(kBlockM, 2); ++i, unfetched += pitch) {
          AG_UNROLL
          for (int j = 0; j < kWidth * kLanes; j += 64 / sizeof(Acc)) AG_PREFETCH(0, unfetched + j);
        }
      }
      return kRound;
    };
    const auto add_part = [&](const auto part, int first, int end) AG_INLINE {
      multiply(
          sums, [&](int i, int k) AG_INLINE { return part.element(i, k); }, b, offset, first, end, prefetch);
    };
    if constexpr (requires { a.each_part(add_part); }) {
      a.each_part(add_part);
    } else {
      add_part(a, 0, depth);
    }
    if (!this->empty_) {
      each_sum<kBlockM, kWidth>([&](int i, int j) AG_INLINE {
        sums[i][j] = sums[i][j] + load<kLanes>(corner + i * pitch + j * kLanes);
      });
    }
    each_sum<kBlockM, kWidth>([&](int i, int j)
                                  AG_INLINE { store(corner + i * pitch + j * kLanes, sums[i][j]); });
  }

  // Takes the steps from `k` to `depth`. Before each round of them, between(k) says how many it should have.
  template <int kHeight, int kWidth, class WordOfA, class PanelB, class Between>
  AG_DEVICE static void multiply(Sum (&sums)[kHeight][kWidth], WordOfA word_of_a, const PanelB& b, int offset,
                                 int k, int depth, Between between) {
    const auto step = [&](int k) AG_INLINE {
      decltype(b.template across<kLanes>(0, k)) across[kWidth];
      AG_UNROLL
      for (int j = 0; j < kWidth; ++j) across[j] = b.template across<kLanes>(offset + j * kLanes, k);
      add_products(sums, word_of_a, across, k);
    };

    // A step that goes lane by lane is too long to gain from unrolling, and one of a partial block too rare.
    constexpr int kSteps = kWidth < kVectors || requires { requires PanelB::kLaneByLane; } ? 1 : 4;
    AG_NO_UNROLL
    while (k + kSteps <= depth) {
      const int wanted = k + between(k), end = wanted + 8 > depth ? depth - kSteps + 1 : wanted;
      AG_NO_UNROLL
      do {
        step(k);
        if constexpr (kSteps > 1) step(k + 1), step(k + 2), step(k + 3);
      } while ((k += kSteps) < end);
    }
    if constexpr (kSteps > 1) {
      AG_NO_UNROLL
      for (; k < depth; ++k) step(k);
    }
  }

  // A panel of codes expands them a word at a time, and so leads the way through K itself.
  template <int kHeight, int kWidth, class WordOfA, class PanelB, class Between>
    requires kExpands<PanelB>
  AG_DEVICE static void multiply(Sum (&sums)[kHeight][kWidth], WordOfA word_of_a, const PanelB& b, int offset,
                                 int, int depth, Between) {
    b.template each_k<kWidth>(offset, depth, [&](int k, int, const auto& weights) AG_INLINE {
      add_products(sums, word_of_a, weights, k);
    });
  }

  template <int kHeight, int kWidth, class WordOfA, class Across>
  AG_DEVICE static void add_products(Sum (&sums)[kHeight][kWidth], WordOfA word_of_a, const Across& across,
                                     int k) {
    each_sum<kHeight, kWidth>([&](int i, int j) AG_INLINE {
      sums[i][j] = Instruction::apply(word_of_a(i, k), across[j], sums[i][j]);
      if (j == kWidth - 1) each_sum<1, kWidth>([&](int, int done) AG_INLINE { settle(sums[i][done]); });
    });
  }

  template <class StageB>
  AG_DEVICE void find_starts(const StageB& stage_b, int depth) const {
    this->each_block(stage_b, {0, 0, this->cols_}, [&](const auto b, int col) AG_INLINE {
      Sum excess[1][kVectors];
      for (Sum& sum : excess[0]) sum = zeros<Acc, kLanes>();
      multiply(excess, [](int, int) AG_INLINE { return kFlip; }, b, 0, 0, depth, [&](int) { return depth; });
      AG_UNROLL
      for (int j = 0; j < kVectors; ++j) store(starts_ + col + j * kLanes, -excess[0][j]);
    });
  }

  Acc* const starts_;
};

// Inner products: vectors along K from both operands, in place. For a few rows against a matrix stored by
// rows.
template <class Config, class Instruction = MultiplyAdd>
class DotAtom : public TileInMemory<Config> {
  using Base = TileInMemory<Config>;
  static constexpr int kBlockM = Config::kBlockM, kBlockN = Config::kBlockN, kLanes = Config::kLanes;
  using typename Base::Acc;
  static constexpr int kStep = kLanes * Instruction::kPacking;
  static constexpr u32 kFlip = kFlipOf<Instruction>;

 public:
  using Base::Base;

  template <class StageA, class StageB>
  AG_DEVICE void accumulate(const StageA& stage_a, const StageB& stage_b, int depth) {
    for (int col = 0; col < this->cols_; col += kBlockN) {
      stage_b.with_panel(col, [&](const auto b) AG_INLINE {
        for (int row = 0; row < this->rows_; row += kBlockM) {
          stage_a.with_panel(row, [&](const auto a) AG_INLINE { multiply_block(a, b, depth, row, col); });
        }
      });
    }
    this->empty_ = false;
  }

 private:
  template <class PanelA, class PanelB>
  AG_DEVICE void multiply_block(const PanelA& a, const PanelB& b, int depth, int row, int col) const {
    Vec<Acc, kLanes> sums[kBlockM][kBlockN], excess[kBlockN];
    each_sum<kBlockM, kBlockN>([&](int i, int j)
                                   AG_INLINE { sums[i][j] = excess[j] = zeros<Acc, kLanes>(); });
    int k = 0;
    for (; k + kStep <= depth; k += kStep) {
      each_sum<kBlockN, kBlockM>([&](int j, int i) AG_INLINE {
        const auto from_b = b.template along<kLanes>(j, k);
        sums[i][j] = Instruction::apply(a.template along<kLanes>(i, k), from_b, sums[i][j]);
        if constexpr (kFlip) {
          if (i == 0) excess[j] = Instruction::apply(kFlip, from_b, excess[j]);
        }
      });
    }
    Vec<Acc, 1> totals[kBlockM][kBlockN];
    each_sum<kBlockM, kBlockN>([&](int i, int j) AG_INLINE {
      totals[i][j] = sum_lanes(kFlip ? sums[i][j] - excess[j] : sums[i][j]);
    });
    AG_NO_UNROLL
    for (; k < depth; ++k) {
      each_sum<kBlockM, kBlockN>([&](int i, int j) AG_INLINE {
        totals[i][j] = multiply_add(Vec<Acc, 1>(a.element(i, k)), b.element(j, k), totals[i][j]);
      });
    }
    each_sum<kBlockM, kBlockN>([&](int i, int j) AG_INLINE { this->add(row + i, col + j, totals[i][j]); });
  }
};

}  // namespace anygemm::universal
