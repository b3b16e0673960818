// Schedulers say which tile, and which part of K, a work-group takes next.
#pragma once

#include "tensor.hpp"

namespace anygemm {

template <int kBatchRank>
struct Tiling {
  i64 m, n, k;
  i64 tile_m, tile_n, slice_k;
  u64 clusters_m, clusters_n, slices;  // a cluster is a block of tiles that run together; often 1 x 1
  u64 band;   // cluster rows that are walked together, so that B is reused from cache
  u64 count;  // of clusters, over all slices and batches
  u64 batch[kBatchRank];
};

// Work-groups take tiles in turn. With as many groups as tiles each takes one; with fewer they are
// persistent.
template <class Config>
class TiledScheduler {
  static constexpr int kRank = Config::kBatchRank;
  static constexpr int kClusterSize = Config::kClusterM * Config::kClusterN;

 public:
  using Tile = anygemm::Tile<kRank>;

  template <class Params, class Group>
  AG_DEVICE TiledScheduler(const Params& params, const Group& group)
      : tiling_(params.tiling),
        index_(group.id() / kClusterSize),
        stride_(group.count() / kClusterSize),
        member_(group.id() % kClusterSize) {}

  AG_DEVICE bool done() const { return index_ >= tiling_.count; }
  AG_DEVICE void advance() { index_ += stride_; }

  AG_DEVICE Tile tile() const { return decode(static_cast<Index>(index_)); }

 private:
  // Division is slow on GPUs, and much slower in 64 bits.
  using Index = If<Config::kWideTileIndex, u64, u32>;

  // Returns index % base, and leaves the quotient in `index`.
  AG_DEVICE static Index take_digit(Index& index, Index base) {
    if (base == 1) return 0;
    const Index digit = index % base;
    index /= base;
    return digit;
  }

  AG_DEVICE Tile decode(Index index) const {
    const Index across = tiling_.clusters_n, down = tiling_.clusters_m, band = tiling_.band;
    Index place = take_digit(index, down * across);
    Index in_band = take_digit(place, band * across);
    const Index row = place * band + take_digit(in_band, least(band, down - place * band));
    const Index col =
        place % 2 ? across - 1 - in_band : in_band;  // turn round: the last of B is still cached

    Tile tile;
    tile.rows = cut(i64(row) * Config::kClusterM + member_ % Config::kClusterM, tiling_.tile_m, tiling_.m);
    tile.cols = cut(i64(col) * Config::kClusterN + member_ / Config::kClusterM, tiling_.tile_n, tiling_.n);
    tile.slice = take_digit(index, tiling_.slices);
    tile.k_begin = tile.slice * tiling_.slice_k;
    tile.k_end = least(tile.k_begin + tiling_.slice_k, tiling_.k);
    tile.flat_batch = index;
    AG_UNROLL
    for (int axis = kRank - 1; axis > 0; --axis) tile.batch[axis] = take_digit(index, tiling_.batch[axis]);
    tile.batch[0] = index;
    return tile;
  }

  AG_DEVICE static Range cut(i64 number, i64 size, i64 total) {
    return {number * size, static_cast<int>(least(size, total - number * size))};
  }

  const Tiling<kRank>& tiling_;
  u64 index_;
  u32 stride_, member_;
};

}  // namespace anygemm
