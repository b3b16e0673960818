// What all schedulers share, and the plain one. The others are in schedulers/.
#pragma once

#include "tensor.hpp"

namespace anygemm {

// A number to divide by. Division takes a GPU hundreds of cycles, so the builder supplies its reciprocal.
struct Divisor {
  u64 value;
  u32 multiplier, shift;

  // Returns index % value, and leaves the quotient in `index`. A 32-bit index must be under 2^31.
  template <class Index>
  AG_DEVICE Index take_digit(Index& index) const {
    const Index whole = index;
    index = sizeof(Index) == 4 ? u64(whole) * multiplier >> shift : whole / value;
    return whole - index * Index(value);
  }
};

// Part `number` of a `total` that is cut into parts of `size`.
AG_DEVICE Range cut(i64 number, i64 size, i64 total) {
  return {number * size, static_cast<int>(least(size, total - number * size))};
}

// How a scheduler cuts K into slices. Mainloops see only the range that a tile is given.
struct CutOfK {
  i64 depth;  // of each slice: whole slabs
  Divisor slices;

  // Gives the tile one slice of a K of `k`.
  template <class Tile>
  AG_DEVICE void assign(Tile& tile, int slice, i64 k) const {
    tile.slice = slice;
    tile.k_begin = slice * depth;
    tile.k_end = least(tile.k_begin + depth, k);
  }

  // As `assign`, for tiles that differ in K. A slice that lies past the end of K is empty.
  template <bool kSplitsK, class Tile>
  AG_DEVICE void assign_ragged(Tile& tile, int slice, i64 k) const {
    if constexpr (kSplitsK) {
      assign(tile, slice, k);
      if (tile.k_begin >= k) tile.k_begin = tile.k_end = 0;
    } else {
      tile.k_end = k;
    }
  }
};

// A cluster is a block of tiles that run together, often just one. A band is some rows of clusters that are
// walked a column at a time, so that B is reused from the cache.
template <int kBatchRank>
struct Tiling {
  i64 m, n, k;
  i64 tile_m, tile_n;
  u64 count;  // of clusters, over all slices and batches
  u64 across, whole_bands;
  CutOfK cut_of_k;
  Divisor per_matrix, per_band, band_height, last_band_height, batch[kBatchRank];
};

// Under `TriangleScheduler`, a tile also stands for its mirror image.
template <class Config>
constexpr bool kMirrors = requires { requires Config::kTriangle; };

// Work-groups take tiles in turn. If there are fewer groups than tiles, each group takes several.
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
        member_(group.id() % kClusterSize),
        tile_(decode(tiling_, index_, member_)) {}

  AG_DEVICE bool done() const { return index_ >= tiling_.count; }
  AG_DEVICE const Tile& tile() const { return tile_; }

  // The next tile is worked out here, so that a mainloop can have that done early.
  AG_DEVICE void advance() {
    index_ += stride_;
    if (!done()) tile_ = decode(tiling_, index_, member_);
  }

  using Index = If<Config::kWideTileIndex, u64, u32>;

  // The tile that one member of a cluster takes.
  AG_DEVICE static Tile decode(const Tiling<kRank>& tiling, Index index, u32 member) {
    Index band = tiling.per_matrix.take_digit(index);
    Index col = tiling.per_band.take_digit(band);
    const Divisor whole = tiling.band_height, last = tiling.last_band_height;
    const Index row = band * Index(whole.value) +
                      (band < Index(tiling.whole_bands) ? whole.take_digit(col) : last.take_digit(col));
    if (band % 2) col = Index(tiling.across) - 1 - col;  // turn round: the last of B is still cached
    return tile_at(tiling, row, col, index, member);
  }

  // A member's tile in the cluster at this row and column. `index` counts the slices of K, then the batch.
  AG_DEVICE static Tile tile_at(const Tiling<kRank>& tiling, Index row, Index col, Index index, u32 member) {
    Tile tile;
    tile.rows = cut(i64(row) * Config::kClusterM + member % Config::kClusterM, tiling.tile_m, tiling.m);
    tile.cols = cut(i64(col) * Config::kClusterN + member / Config::kClusterM, tiling.tile_n, tiling.n);
    tiling.cut_of_k.assign(tile, tiling.cut_of_k.slices.take_digit(index), tiling.k);
    set_batch(tiling, tile, index);
    return tile;
  }

  AG_DEVICE static void set_batch(const Tiling<kRank>& tiling, Tile& tile, Index index) {
    tile.flat_batch = index;
    AG_UNROLL
    for (int axis = kRank - 1; axis > 0; --axis) tile.batch[axis] = tiling.batch[axis].take_digit(index);
    tile.batch[0] = index;
  }

 private:
  const Tiling<kRank>& tiling_;
  u64 index_;
  u32 stride_, member_;
  Tile tile_;
};

}  // namespace anygemm
