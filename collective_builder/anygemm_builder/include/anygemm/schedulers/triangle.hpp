// The scheduler of a symmetric product. It hands out the square tiles on and above the diagonal, and the
// mainloop writes each one's mirror image too.
#pragma once

#include "../scheduler.hpp"

namespace anygemm {

template <class Config>
class TriangleScheduler {
  static constexpr int kRank = Config::kBatchRank;

 public:
  using Tile = anygemm::Tile<kRank>;

  template <class Params, class Group>
  AG_DEVICE TriangleScheduler(const Params& params, const Group& group)
      : tiling_(params.tiling), index_(group.id()), stride_(group.count()) {}

  AG_DEVICE bool done() const { return index_ >= tiling_.count; }
  AG_DEVICE void advance() { index_ += stride_; }

  // The diagonals are taken from the far corner inwards, so that the half tiles come last and even out the
  // load.
  AG_DEVICE Tile tile() const {
    const u64 side = tiling_.across, per_matrix = side * (side + 1) / 2;
    u64 index = index_ / per_matrix, row = index_ % per_matrix, length = 1;
    for (; row >= length; ++length) row -= length;

    Tile tile;
    tile.rows = cut(row, tiling_.tile_m, tiling_.m);
    tile.cols = cut(row + side - length, tiling_.tile_n, tiling_.n);
    tiling_.cut_of_k.assign(tile, tiling_.cut_of_k.slices.take_digit(index), tiling_.k);
    tile.flat_batch = index;
    for (int axis = kRank; axis-- > 0;) tile.batch[axis] = tiling_.batch[axis].take_digit(index);
    return tile;
  }

 private:
  const Tiling<kRank>& tiling_;
  u64 index_;
  u32 stride_;
};

}  // namespace anygemm
