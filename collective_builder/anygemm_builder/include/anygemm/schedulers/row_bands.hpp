// A scheduler for sinks that reduce along rows: a work-group keeps to one band of rows while it walks a slice
// of the columns, so the running result never leaves it.
#pragma once

#include "../kernel.hpp"

namespace anygemm {

struct Banding {
  i64 m, n, k, tile_m, tile_n;
  i64 steps;  // tiles in a slice; those past the last column are empty
  i64 walks;  // slices, over all bands of clusters
  Divisor slices;
};

struct BandTile : Tile<1> {
  int turn;   // which of the work-group's walks it is in
  bool last;  // of its walk
};

// A mainloop whose kTurns parts take tiles in turn gets as many walks, interleaved.
template <class Config>
class RowBandScheduler {
  static constexpr int kTurns = Config::kTurns, kClusterSize = Config::kClusterM;
  using Index = If<Config::kWideTileIndex, u64, u32>;

 public:
  using Tile = BandTile;

  template <class Params, class Group>
  AG_DEVICE RowBandScheduler(const Params& params, const Group& group)
      : banding_(params.banding),
        walk_(group.id() / kClusterSize * kTurns),
        stride_(group.count() / kClusterSize * kTurns),
        member_(group.id() % kClusterSize) {}

  AG_DEVICE bool done() const { return walk_ >= Index(banding_.walks); }

  AG_DEVICE void advance() {
    if (++taken_ == u32(banding_.steps) * kTurns) taken_ = 0, walk_ += stride_;
  }

  AG_DEVICE Tile tile() const {
    Tile tile{};
    tile.turn = taken_ % kTurns;
    tile.last = taken_ / kTurns + 1 == u32(banding_.steps);
    Index band = walk_ + tile.turn;
    tile.slice = banding_.slices.take_digit(band);
    tile.rows = cut(i64(band) * kClusterSize + member_, banding_.tile_m, banding_.m);
    tile.cols = cut(u32(tile.slice * banding_.steps + taken_ / kTurns), banding_.tile_n, banding_.n);
    tile.k_end = banding_.k;
    return tile;
  }

 private:
  const Banding& banding_;
  Index walk_;
  u32 stride_, member_, taken_ = 0;
};

}  // namespace anygemm
