// The universal mainloop's atoms for a group of one work-item with wide vectors.
//
// A tile is sized for the caches, so its accumulators live in memory, and one block of them at a time in
// registers. Config's tile is only a capacity: the scheduler cuts tiles that share the work out evenly.
#pragma once

#include "cpu_copies.hpp"

namespace anygemm::universal {

template <class Config>
class TileInMemory {
 protected:
  using Acc = typename Config::Accumulator;
  static constexpr int kLanes = Config::kLanes, kBlockM = Config::kBlockM, kBlockN = Config::kBlockN;

 public:
  struct Memory {
    alignas(64) Acc values[Config::kTileM * (Config::kTileN + 2 * kLanes)];
  };

  template <class Tile>
  AG_DEVICE TileInMemory(const Group&, Memory& memory, const Tile& tile)
      : rows_(tile.rows.count),
        cols_(tile.cols.count),
        pitch_((ceil_div(ceil_div(cols_, kBlockN) * kBlockN, kLanes) + 1) * kLanes),
        values_(memory.values) {}

  template <class Tile, class Sink>
  AG_DEVICE void drain(const Tile& tile, Sink& sink) const {
    // A long epilogue is one chain of dependent instructions, so it gets two registers of values at a time.
    constexpr int kSpan = Config::kSpanLanes;
    for (int row = 0; row < rows_; ++row) {
      if constexpr (requires { sink.take_row(tile, row, values_); }) {
        sink.take_row(tile, row, at(row, 0));
      } else {
        for (int col = 0; col < cols_; col += kSpan)
          sink.take(Span<Tile, kSpan>{tile, row, col}, load<kSpan>(at(row, col)));
      }
    }
  }

 protected:
  AG_DEVICE Acc* at(int row, int col) const { return values_ + row * pitch_ + col; }

  // The first slab overwrites, which saves clearing the tile.
  template <int N>
  AG_DEVICE void add(int row, int col, const Vec<Acc, N>& sum) const {
    store(at(row, col), empty_ ? sum : sum + load<N>(at(row, col)));
  }

  const int rows_, cols_, pitch_;
  bool empty_ = true;

 private:
  Acc* const values_;
};

// Outer products: vectors across B's rows, times one word of A after another.
template <class Config, class Instruction = MultiplyAdd>
class VectorAtom : public TileInMemory<Config> {
  using Base = TileInMemory<Config>;
  using Base::kBlockM, Base::kBlockN, Base::kLanes;
  using typename Base::Acc;
  static constexpr int kVectors = kBlockN / kLanes;

 public:
  using Base::Base;

  // A panel of A stays in the first-level cache while a strip of B streams past from the second.
  template <class StageA, class StageB>
  AG_DEVICE void accumulate(const StageA& stage_a, const StageB& stage_b, int depth) {
    const int words = ceil_div(depth, Instruction::kPacking);
    for (int strip = 0; strip < this->cols_; strip += Config::kStripN) {
      const int strip_end = least(strip + Config::kStripN, this->cols_);
      for (int row = 0; row < this->rows_; row += kBlockM) {
        stage_a.with_panel(row, [&](const auto a) AG_INLINE {
          for (int col = strip; col < strip_end; col += kBlockN) {
            stage_b.with_panel(col, [&](const auto b) AG_INLINE { multiply_block(a, b, words, row, col); });
          }
        });
      }
    }
    this->empty_ = false;
  }

 private:
  template <class PanelA, class PanelB>
  AG_DEVICE void multiply_block(const PanelA& a, const PanelB& b, int depth, int row, int col) const {
    Vec<Acc, kLanes> sum[kBlockM][kVectors];
    each([&](int i, int j) AG_INLINE { sum[i][j] = zeros<Acc, kLanes>(); });
    const auto step = [&](int k) AG_INLINE {
      decltype(b.template across<kLanes>(0, k)) across[kVectors];
      AG_UNROLL
      for (int j = 0; j < kVectors; ++j) across[j] = b.template across<kLanes>(j * kLanes, k);
      each([&](int i, int j)
               AG_INLINE { sum[i][j] = Instruction::apply(a.element(i, k), across[j], sum[i][j]); });
    };
    int k = 0;
    if constexpr (!requires { requires PanelB::kLaneByLane; }) {  // such a step is too long to gain from this
      AG_NO_UNROLL
      for (; k + 4 <= depth; k += 4) step(k), step(k + 1), step(k + 2), step(k + 3);
    }
    AG_NO_UNROLL
    for (; k < depth; ++k) step(k);
    each([&](int i, int j) AG_INLINE { this->add(row + i, col + j * kLanes, sum[i][j]); });
  }

  template <class Visit>
  AG_DEVICE static void each(Visit visit) {
    AG_UNROLL
    for (int i = 0; i < kBlockM * kVectors; ++i) visit(i / kVectors, i % kVectors);
  }
};

// Inner products: vectors along K from both operands, in place. For a few rows against a matrix stored by
// rows.
template <class Config>
class DotAtom : public TileInMemory<Config> {
  using Base = TileInMemory<Config>;
  using Base::kBlockM, Base::kBlockN, Base::kLanes;
  using typename Base::Acc;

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
    Vec<Acc, kLanes> sum[kBlockM][kBlockN];
    Vec<Acc, 1> total[kBlockM][kBlockN];
    each([&](int i, int j) AG_INLINE { sum[i][j] = zeros<Acc, kLanes>(); });
    int k = 0;
    for (; k + kLanes <= depth; k += kLanes) step<kLanes>(a, b, k, sum);
    each([&](int i, int j) AG_INLINE { total[i][j] = sum_lanes(sum[i][j]); });
    AG_NO_UNROLL
    for (; k < depth; ++k) step<1>(a, b, k, total);
    each([&](int i, int j) AG_INLINE { this->add(row + i, col + j, total[i][j]); });
  }

  template <int N, class PanelA, class PanelB>
  AG_DEVICE static void step(const PanelA& a, const PanelB& b, int k, Vec<Acc, N> (&sum)[kBlockM][kBlockN]) {
    each([&](int i, int j) AG_INLINE {
      sum[i][j] = multiply_add(a.template along<N>(i, k), b.template along<N>(j, k), sum[i][j]);
    });
  }

  template <class Visit>
  AG_DEVICE static void each(Visit visit) {
    AG_UNROLL
    for (int i = 0; i < kBlockM * kBlockN; ++i) visit(i % kBlockM, i / kBlockM);
  }
};

}  // namespace anygemm::universal
