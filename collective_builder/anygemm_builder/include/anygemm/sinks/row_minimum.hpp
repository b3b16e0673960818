// The sink that keeps each row's lowest score and where it was. A NaN is lower than nothing, so it never
// wins.
#pragma once

#include "../schedulers/row_bands.hpp"

namespace anygemm {

// One value for each column, in a line that runs on past every tile. So reading it takes no test for edges.
template <class T>
struct PaddedLine {
  using Element = T;
  static constexpr int kAccess = 16 / sizeof(T);
  static constexpr bool kPadded = true;

  T* data;

  AG_DEVICE Window<T, kAccess> window(const Tile<1>& tile) const {
    return {data + tile.cols.first, 0, 1, 0, 0};
  }
};

template <class Acc>
struct alignas(2 * sizeof(Acc)) Best {
  Acc score;
  i32 col;

  AG_DEVICE static constexpr Best none() { return {__builtin_bit_cast(f32, 0x7f800000), -1}; }

  AG_DEVICE void consider(const Best& other) {
    if (other.score < score || (other.score == score && other.col < col)) *this = other;
  }
};

template <class Acc, int N>
AG_DEVICE Best<Acc> best_lane(const Vec<Acc, N>& scores, const Vec<i32, N>& cols) {
  if constexpr (N == 1) {
    return {scores[0], cols[0]};
  } else {
    const auto left = slice<N / 2>(scores, 0), right = slice<N / 2>(scores, N / 2);
    const auto left_cols = slice<N / 2>(cols, 0), right_cols = slice<N / 2>(cols, N / 2);
    const auto better = (right < left) | (equal(right, left) & (right_cols < left_cols));
    return best_lane(select(better, right, left), select(better, right_cols, left_cols));
  }
}

// NaN only if all are.
template <class Acc, int N>
AG_DEVICE Acc lowest_lane(const Vec<Acc, N>& scores) {
  if constexpr (N == 1) {
    return scores[0];
  } else {
    const Vec<Acc, N / 2> left = slice<N / 2>(scores, 0), right = slice<N / 2>(scores, N / 2);
    if constexpr (requires { native_fmin(left, right); }) {
      return lowest_lane(native_fmin(left, right));
    } else {
      return lowest_lane(select((right < left) | is_nan(left), right, left));
    }
  }
}

// A row is shared between kOwners work-items, or between the lanes of a SIMD register. Each has a running
// result of its own and meets its columns in rising order. At the end of a walk those are combined into the
// slice's entry of out0 (the score) and out1 (the column).
template <class Config, class Params, class Epilogue>
class RowMinimum {
  using Acc = typename Config::Accumulator;
  static constexpr int kOwners = Config::kOwners, kRows = Config::kTurns * Config::kTileM;

  struct LaneResults {
    static constexpr int kLanes = AG_SIMD ? kOwners : 1;

    Vec<Acc, kLanes> scores;
    Vec<i32, kLanes> first_cols;

    AG_DEVICE Best<Acc> best() const {
      const Best<Acc> found = best_lane(scores, first_cols + lane_numbers<kLanes>());
      return found.score < Best<Acc>::none().score ? found : Best<Acc>::none();
    }
    AG_DEVICE void clear() { scores = Best<Acc>::none().score, first_cols = -1; }
  };

  struct ItemResults {
    Best<Acc> items[kOwners];

    AG_DEVICE Best<Acc> best() const {
      Best<Acc> found = items[0];
      AG_NO_UNROLL
      for (int owner = 1; owner < kOwners; ++owner) found.consider(items[owner]);
      return found;
    }
    AG_DEVICE void clear() {
      AG_NO_UNROLL
      for (auto& each : items) each = Best<Acc>::none();
    }
  };

 public:
  struct Shared {
    If<AG_SIMD, LaneResults, ItemResults> rows[kRows];
  };

  // A barrier must come between this and the first span.
  AG_DEVICE RowMinimum(const Params& params, const Group& group, Shared& shared)
      : params_(params), shared_(shared) {
    AG_NO_UNROLL
    for (int row = group.item(); row < kRows; row += Config::kItems) shared.rows[row].clear();
  }

  template <class Span, int N, class Inputs>
  AG_DEVICE void take(const Span& span, const Vec<Acc, N>& acc, const Inputs& inputs) const {
    Epilogue::apply(params_, span, acc, inputs, [&](auto, const auto&, const Vec<Acc, N>& scores) AG_INLINE {
      update(shared_.rows[span.tile.turn * Config::kTileM + span.row], span, scores);
    });
  }

  // With SIMD, a row comes whole, so that its running result can stay in registers.
  AG_DEVICE void take_row(const BandTile& tile, int row, const Acc* acc) const {
    LaneResults results = shared_.rows[row];
    const auto step = [&](int col, auto whole) AG_INLINE {
      const Span<BandTile, kOwners> span{tile, row, col};
      Epilogue::apply(params_, span, load<kOwners>(acc + col), Epilogue::fetch(params_, span),
                      [&](auto, const auto&, auto scores) AG_INLINE {
                        // What overhangs the tile belongs to the next.
                        if constexpr (!decltype(whole)::value)
                          scores = select(lane_numbers<kOwners>() < tile.cols.count - col, scores,
                                          Best<Acc>::none().score);
                        update(results, span, scores);
                      });
    };
    int col = 0;
    for (; col + kOwners <= tile.cols.count; col += kOwners) step(col, Constant<1>{});
    if (col < tile.cols.count) step(col, Constant<0>{});
    shared_.rows[row] = results;
  }

  template <class Span, int N>
  AG_DEVICE void take(const Span& span, const Vec<Acc, N>& acc) const {
    take(span, acc, Epilogue::fetch(params_, span));
  }

  template <class Barrier>
  AG_DEVICE void end_tile(const BandTile& tile, u32 item, u32 items, Barrier barrier) const {
    if (!tile.last) return;
    barrier();
    AG_NO_UNROLL
    for (int row = item; row < (AG_SIMD ? tile.rows.count : Config::kTileM); row += items) {
      auto& results = shared_.rows[tile.turn * Config::kTileM + row];
      const Best<Acc> best = results.best();
      results.clear();
      if (row >= tile.rows.count) continue;
      *params_.out0.matrix(tile).window(tile.rows, {0, 1}).address(row, 0) = best.score;
      *params_.out1.matrix(tile).window(tile.rows, {0, 1}).address(row, 0) = best.col;
    }
    barrier();
  }

 private:
  template <class Span, int N>
  AG_DEVICE static void update(LaneResults& results, const Span& span, const Vec<Acc, N>& scores) {
    const Mask<N> lower = scores < results.scores;
    results.scores = select(lower, scores, results.scores);
    results.first_cols = select(lower, Vec<i32, N>(span.tile.cols.first + span.col), results.first_cols);
  }

  // Neighbouring work-items hold neighbouring runs; and a new set of them takes over every kOwnedWidth
  // columns.
  template <class Span, int N>
  AG_DEVICE static void update(ItemResults& results, const Span& span, const Vec<Acc, N>& scores) {
    constexpr u32 kAcross = Span::kPitch / Span::kRun;
    const u32 col = span.col, set = kOwners > kAcross ? col / Config::kOwnedWidth : 0;
    Best<Acc>& kept = results.items[set * kAcross + col % Span::kPitch / Span::kRun];
    // A running minimum with its position would be one long chain, which few warps cannot hide.
    const Acc to_beat = kept.score, lowest = lowest_lane(scores);
    int offset = Span::offset(N - 1);
    AG_UNROLL
    for (int lane = N - 2; lane >= 0; --lane) offset = scores[lane] == lowest ? Span::offset(lane) : offset;
    if (lowest < to_beat) kept = {lowest, i32(span.tile.cols.first) + span.col + offset};
  }

  const Params& params_;
  Shared& shared_;
};

}  // namespace anygemm
