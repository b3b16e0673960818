// Writes the mirror image of a warp's accumulators, for a tile that TriangleScheduler gave out.
#pragma once

#include "sinks.hpp"

namespace anygemm {

// A column of a strip becomes 16 adjacent elements of a row, which eight lanes hand to the portable sink.
template <class Config, int kStripPitch, class Params, class Epilogue, class Portable, class Tile, class Acc,
          int kStrips, int kCount>
AG_DEVICE void drain_mirrored(const Tile& tile, const PatchSink<Params, Epilogue, Portable>& sink, int row,
                              const Acc (&strips)[kStrips][kCount]) {
  constexpr int kSide = Config::kSquareDown * Config::kClusterM * Config::kTileM;
  if (tile.rows.first / kSide == tile.cols.first / kSide) return;
  Tile image = tile;
  image.rows = tile.cols, image.cols = tile.rows;

  // The epilogue's inputs for several columns are fetched together, as a store would hold the next load up.
  using Span = anygemm::Span<Tile, 2, 1, 8>;
  constexpr int kColumns = kCount / 2, kTogether = least(8, kColumns & -kColumns);
  AG_UNROLL
  for (int first = 0; first < kStrips * kColumns; first += kTogether) {
    const int strip = first / kColumns;
    const auto span_at = [&](int i) {
      return Span{image, int(i / 2 * 8 + i % 2 + lane_index() % 4 * 2),
                  int(row + strip * kStripPitch + lane_index() / 4)};
    };
    typename Epilogue::template Inputs<Span> inputs[kTogether];
    AG_UNROLL
    for (int i = 0; i < kTogether; ++i)
      inputs[i] = Epilogue::fetch(sink.params, span_at(first % kColumns + i));
    AG_UNROLL
    for (int i = 0; i < kTogether; ++i) {
      const int column = first % kColumns + i, at = column / 2 * 4 + column % 2;
      Vec<Acc, 2> values;
      values.set(0, strips[strip][at]);
      values.set(1, strips[strip][at + 2]);
      sink.portable.take(span_at(column), values, inputs[i]);
    }
  }
}

}  // namespace anygemm
