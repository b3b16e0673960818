// From the accumulator layout of the matrix instructions to spans.
//
// A warp holds 16 rows. Lane l has rows l / 4 and l / 4 + 8, and of every eight columns the two from 2 * (l % 4).
#pragma once

#include "shared_tile.hpp"

namespace anygemm {

// Calls visit(span, values) for this lane's two rows of the 16 x kCols patch that starts at (row, col).
template <int kCols, class Tile, class Acc, class Visit>
AG_DEVICE void for_each_span(const Tile& tile, int row, int col, const Acc* fragments, Visit visit) {
  constexpr int kLanes = kCols / 4;
  AG_UNROLL
  for (int half = 0; half < 2; ++half) {
    Vec<Acc, kLanes> values;
    AG_UNROLL
    for (int i = 0; i < kLanes; ++i) values.set(i, fragments[i / 2 * 4 + half * 2 + i % 2]);
    visit(Span<Tile, kLanes, 2, 8>{tile, int(row + half * 8 + lane_index() / 4), int(col + lane_index() % 4 * 2)}, values);
  }
}

// Lets any portable sink take patches.
template <class Config, class Sink>
struct PatchSink : Sink {
  using Sink::Sink;

  template <class Tile, class Acc>
  AG_DEVICE void take_patch(const Tile& tile, int row, int col, const Acc* fragments) {
    for_each_span<Config::kPatchN>(tile, row, col, fragments,
                                   [&](const auto& span, const auto& values) { this->take(span, values); });
  }

  AG_DEVICE void finish() {}
};

// Hands on a warp's kStrips strips of 16 rows, kStripPitch rows apart, in patches.
template <class Config, int kStripPitch, class Tile, class Sink, class Acc, int kStrips, int kCount>
AG_DEVICE void drain_strips(const Tile& tile, Sink& sink, int row, int col, const Acc (&strips)[kStrips][kCount]) {
  AG_UNROLL
  for (int strip = 0; strip < kStrips; ++strip) {
    AG_UNROLL
    for (int first = 0; first < 2 * kCount; first += Config::kPatchN) {
      const int top = row + strip * kStripPitch;
      if (top < tile.rows.count && col + first < tile.cols.count) {
        sink.take_patch(tile, top, col + first, &strips[strip][first / 2]);
      }
    }
  }
}

}  // namespace anygemm
