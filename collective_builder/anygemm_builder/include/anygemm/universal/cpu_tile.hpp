// What a CPU's atoms share: a tile's accumulators, the order of its blocks, and their way to the sink.
//
// A tile is sized for the caches, so its accumulators live in memory, and one block of them at a time in
// registers. Config's tile is only a capacity: the scheduler cuts tiles that share the work out evenly.
#pragma once

#include "cpu_copies.hpp"

namespace anygemm::universal {

// The blocks of one panel of A within one strip of B: its first row, and a range of columns.
struct Stretch {
  int row, first_col, end_col;
};

template <class Config>
class TileInMemory {
 protected:
  using Acc = typename Config::Accumulator;
  static constexpr int kLanes = Config::kLanes, kBlockM = Config::kBlockM, kBlockN = Config::kBlockN;

 public:
  struct Memory {
    static constexpr int kSide = greatest(Config::kTileM, Config::kTileN) + kLanes;
    static constexpr int kRows = kMirrors<Config> ? kSide : Config::kTileM,
                         kCols = kMirrors<Config> ? kSide + kBlockN : Config::kTileN;
    alignas(64) Acc values[kRows * (kCols + 2 * kLanes)];
  };

  template <class Tile>
  AG_DEVICE TileInMemory(const Group&, Memory& memory, const Tile& tile)
      : rows_(tile.rows.count),
        cols_(tile.cols.count),
        pitch_(pitch_for(kMirrors<Config> ? greatest(rows_, cols_) : cols_)),
        is_small_((rows_ + cols_) * (tile.k_end - tile.k_begin) + rows_ * cols_ <= kSmallBytes / sizeof(Acc)),
        is_diagonal_(kMirrors<Config> && tile.rows.first == tile.cols.first),
        values_(memory.values) {}

  template <class Tile, class Sink>
  AG_DEVICE void drain(const Tile& tile, Sink& sink) const {
    if constexpr (kMirrors<Config>) {
      Tile side = tile;
      AG_NO_UNROLL
      for (int is_mirror = is_diagonal_; is_mirror < 2; ++is_mirror) {
        if (is_mirror) mirror(), side.rows = tile.cols, side.cols = tile.rows;
        drain_rows(side, sink, 0, side.rows.count);
      }
    } else if constexpr (!kDrainsEarly<Config>) {
      drain_rows(tile, sink, 0, rows_);
    }
  }

 protected:
  AG_DEVICE Acc* at(int row, int col) const { return values_ + (row - first_row_) * pitch_ + col; }

  // The first slab overwrites, which saves clearing the tile.
  template <int N>
  AG_DEVICE void add(int row, int col, const Vec<Acc, N>& sum) const {
    store(at(row, col), empty_ ? sum : sum + load<N>(at(row, col)));
  }

  // Calls multiply(panel of A, stretch, lookaheads) until the slab is done. A panel stays in the first-level
  // cache while a strip of B streams past from the second.
  template <class StageA, class StageB, class Outlet, class Multiply>
  AG_DEVICE void each_stretch(const StageA& stage_a, const StageB& stage_b, Outlet outlet,
                              Multiply multiply) {
    Lookaheads ahead;
    for (int strip = 0; strip < cols_; strip += Config::kStripN) {
      const int end_col = least(strip + Config::kStripN, cols_);
      const int end_row = is_diagonal_ ? least(rows_, end_col) : rows_;
      for (int row = 0; row < end_row; row += kBlockM) {
        if (!is_small_) aim(ahead, stage_a, stage_b, outlet, row, end_col == cols_ ? end_row : 0);
        // With a single slab and a single strip, each panel's sums can take the place of the last one's.
        if (kDrainsEarly<Config> && empty_ && outlet.is_last && cols_ <= Config::kStripN) first_row_ = row;
        const int first_col = is_diagonal_ ? greatest(strip, row / kLanes * kLanes) : strip;
        stage_a.with_panel(
            row, [&](const auto a) AG_INLINE { multiply(a, Stretch{row, first_col, end_col}, ahead); });
        if constexpr (kDrainsEarly<Config>) {
          if (outlet.is_last && end_col == cols_)
            drain_rows(outlet.tile, outlet.sink, row, least(row + kBlockM, rows_));
        }
      }
    }
    empty_ = false;
  }

  // Calls multiply(panel of B, its first column) for each block that a stretch meets.
  template <class StageB, class Multiply>
  AG_DEVICE void each_block(const StageB& stage_b, Stretch stretch, Multiply multiply) const {
    for (int col = stretch.first_col / kBlockN * kBlockN; col < stretch.end_col; col += kBlockN)
      stage_b.with_panel(col, [&](const auto b) AG_INLINE { multiply(b, col); });
  }

  const int rows_, cols_, pitch_;
  const bool is_small_;  // too small to repay prefetching
  bool empty_ = true;

 private:
  static constexpr int kSmallBytes = 512 << 10;

  // Sets what is prefetched beside the panel at `row`. In the last strip, `end_row` is where the panels end.
  template <class StageA, class StageB, class Outlet>
  AG_DEVICE static void aim(Lookaheads& ahead, const StageA& stage_a, const StageB& stage_b, Outlet outlet,
                            int row, int end_row) {
    // So many rows take about as long as B's next slab needs. Any sooner, and it would leave the cache again.
    constexpr int kRowsForB = kBlockM * (kBlockN * sizeof(Acc) * 24 / Lookahead::kBytes + 4);
    if constexpr (requires { stage_a.lookahead(row); }) ahead.a = stage_a.lookahead(row + kBlockM);
    if constexpr (requires { stage_b.lookahead(); }) {
      const int due = greatest(0, end_row - kRowsForB) / kBlockM * kBlockM;
      if (end_row && !outlet.is_last && row == due) ahead.b = stage_b.lookahead();
    }
    if constexpr (requires { outlet.sink.destination(outlet.tile); }) {
      if (end_row && outlet.is_last) ahead.b = {outlet.sink.destination(outlet.tile), row, kBlockM};
    }
  }

  AG_DEVICE static int pitch_for(int cols) {
    return (ceil_div(ceil_div(cols, kBlockN) * kBlockN, kLanes) + 1) * kLanes;
  }

  template <class Tile, class Sink>
  AG_DEVICE void drain_rows(const Tile& tile, Sink& sink, int first, int end) const {
    // A long epilogue is one chain of dependent instructions, so it gets two registers of values at a time.
    constexpr int kSpan = Config::kSpanLanes;
    AG_NO_UNROLL
    for (int row = first; row < end; ++row) {
      const Acc* const sums = at(row, 0);
      if constexpr (requires { sink.take_row(tile, row, sums); }) {
        sink.take_row(tile, row, sums);
      } else {
        for (int col = 0; col < tile.cols.count; col += kSpan)
          sink.take(Span<Tile, kSpan>{tile, row, col}, load<kSpan>(sums + col));
      }
    }
  }

  // Transposes the tile, a square of registers at a time. One on the diagonal keeps its upper half.
  AG_DEVICE void mirror() const {
    const int side = greatest(rows_, cols_);
    for (int row = 0; row < side; row += kLanes) {
      for (int col = row; col < side; col += kLanes) {
        Vec<Acc, kLanes> squares[2][kLanes];
        const int corners[2] = {row, col}, count = is_diagonal_ || row == col ? 1 : 2;
        AG_NO_UNROLL
        for (int which = 0; which < count; ++which) {
          Vec<Acc, kLanes> square[kLanes];
          AG_UNROLL
          for (int i = 0; i < kLanes; ++i)
            square[i] = load<kLanes>(at(corners[which] + i, corners[1 - which]));
          transpose(square);
          AG_UNROLL
          for (int i = 0; i < kLanes; ++i) squares[which][i] = square[i];
        }
        AG_NO_UNROLL
        for (int i = 0; i < count * kLanes; ++i) {
          const int which = i / kLanes, line = i % kLanes;
          Acc* const to = at(corners[1 - which] + line, corners[which]);
          const int replaced = is_diagonal_ && row == col ? line : kLanes;
          store(to, select(lane_numbers<kLanes>() < replaced, squares[which][line], load<kLanes>(to)));
        }
      }
    }
  }

  const bool is_diagonal_;
  int first_row_ = 0;
  Acc* const values_;
};

}  // namespace anygemm::universal
