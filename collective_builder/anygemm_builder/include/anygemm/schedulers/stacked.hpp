// The scheduler for groups that are stacked along the rows. A tile's batch is its group.
#pragma once

#include "../kernel.hpp"

namespace anygemm {

// Only the rows from `first_row` to `end_row` are computed.
template <class Ends>
struct Stacking {
  Ends ends;
  i64 groups, first_row, end_row, n, k;
  i64 tile_m, tile_n, across, band;
  i64 with_vacant;  // whether the rows after the last group get tiles too
  Divisor cluster_rows;
  CutOfK cut_of_k;
};

// The groups' ends are known only to the device, so each work-group walks through them once, taking its turn
// at the tiles. An end that falls back or overruns is clamped.
template <class Config>
class StackedScheduler {
  static constexpr int kClusterSize = Config::kClusterM * Config::kClusterN;
  using Index = If<Config::kWideTileIndex, u64, u32>;

 public:
  using Tile = anygemm::Tile<1>;

  template <class Params, class Group>
  AG_DEVICE StackedScheduler(const Params& params, const Group& group)
      : stacking_(params.stacking),
        index_(group.id() / kClusterSize),
        stride_(group.count() / kClusterSize),
        member_(group.id() % kClusterSize),
        end_(stacking_.first_row) {
    group.await_inputs();  // an earlier kernel may be writing the ends
    find_group();
  }

  AG_DEVICE bool done() const { return group_ >= stacking_.groups + stacking_.with_vacant; }

  AG_DEVICE void advance() {
    index_ += stride_;
    find_group();
  }

  // A band of rows is walked a column at a time, so that B is reused from the cache.
  AG_DEVICE Tile tile() const {
    Index index = index_;
    const int slice = Config::kSplitsK ? stacking_.cut_of_k.slices.take_digit(index) : 0;
    const Index band = stacking_.band, per_band = band * Index(stacking_.across);
    const Index top = index / per_band * band, within = index % per_band, height = least(band, down_ - top);
    const i64 row = (top + within % height) * Config::kClusterM + member_ % Config::kClusterM;
    const i64 col = within / height * Config::kClusterN + member_ / Config::kClusterM;

    Tile tile{};
    tile.vacant = group_ == stacking_.groups;
    tile.flat_batch = tile.batch[0] = tile.vacant ? greatest(group_ - 1, 0) : group_;
    tile.rows = cut(row, stacking_.tile_m, end_ - begin_);
    tile.rows.first += begin_;
    tile.cols = cut(col, stacking_.tile_n, stacking_.n);
    stacking_.cut_of_k.template assign_ragged<Config::kSplitsK>(tile, slice, tile.vacant ? 0 : stacking_.k);
    return tile;
  }

 private:
  AG_DEVICE void find_group() {
    const auto& ends = stacking_.ends.first;
    const Index in_a_row = stacking_.across * (Config::kSplitsK ? stacking_.cut_of_k.slices.value : 1);
    while (index_ >= down_ * in_a_row) {
      index_ -= down_ * in_a_row;
      ++group_;
      if (done()) return;
      const i64 given = group_ < stacking_.groups ? ends.data[group_ * ends.pitch] : stacking_.end_row;
      begin_ = end_;
      end_ = least(greatest<i64>(given, begin_), stacking_.end_row);
      down_ = end_ - begin_ + stacking_.cluster_rows.value - 1;
      stacking_.cluster_rows.take_digit(down_);
    }
  }

  const Stacking<Tensor<typename Config::Offset, 1, 1>>& stacking_;
  Index index_;  // among the current group's clusters
  u32 stride_, member_;
  int group_ = -1;
  Index begin_ = 0, end_, down_ = 0;
};

}  // namespace anygemm
