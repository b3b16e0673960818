// A scheduler for sinks that reduce. A work-group walks through a whole patch of tiles, a row of them at a
// time, so that what it combines leaves it only once.
#pragma once

#include "../kernel.hpp"

namespace anygemm {

template <int kBatchRank>
struct Walking {
  Tiling<kBatchRank> patches;  // as if each were one element
  i64 m, n, tile_m, tile_n;
  i64 across;       // the tiles in a row of the whole matrix
  i64 down, steps;  // the rows and columns of tiles in a patch; those past the edge are empty
  i64 jump;         // from one tile of a row to the next, counted round the patch
};

// How far a walk has come.
struct Progress {
  int down, across;  // which patch it is in
  u32 step;          // how many tiles of this row came before
  bool ends_row, is_top;
};

template <int kBatchRank>
struct WalkedTile : Tile<kBatchRank> {
  Progress progress;
};

// Under any other scheduler, each tile is a patch.
template <class AnyTile>
AG_DEVICE Progress progress_of(const AnyTile& tile, i64 tile_n) {
  if constexpr (requires { tile.progress; }) {
    return tile.progress;
  } else {
    return {0, int(tile.cols.first / tile_n), 0, true, true};
  }
}

// A mainloop whose kTurns parts take tiles in turn gets as many walks, interleaved.
template <class Config>
class WalkingScheduler {
  static constexpr int kRank = Config::kBatchRank, kTurns = Config::kTurns, kClusterSize = Config::kClusterM;
  static_assert(kTurns <= 2 && Config::kClusterN == 1);
  // Where many work-items share a compute unit, registers are scarce, and they hide each other's arithmetic.
  static constexpr bool kKeepsPatches = Config::kItems * Config::kGroupsPerUnit < 512;
  using Index = If<Config::kWideTileIndex, u64, u32>;

 public:
  using Tile = WalkedTile<kRank>;

  template <class Params, class Group>
  AG_DEVICE WalkingScheduler(const Params& params, const Group& group)
      : walking_(params.walking),
        index_(group.id() / kClusterSize * kTurns),
        stride_(group.count() / kClusterSize * kTurns),
        member_(group.id() % kClusterSize) {
    find_patches();
  }

  AG_DEVICE bool done() const { return index_ >= Index(walking_.patches.count); }

  AG_DEVICE void advance() {
    if (kTurns > 1 && (turn_ ^= 1)) return;
    place_ += u32(walking_.jump);
    if (place_ >= u32(walking_.steps)) place_ -= u32(walking_.steps);
    if (++step_ < u32(walking_.steps)) return;
    step_ = 0;
    if (Config::kWalksDown && ++row_ < u32(walking_.down)) return;
    row_ = 0, index_ += stride_;
    find_patches();
  }

  AG_DEVICE Tile tile() const {
    const Patch patch = !kKeepsPatches ? find_patch(turn_) : turn_ ? patches_[kTurns - 1] : patches_[0];
    Tile tile{};
    tile.turn = turn_;
    tile.progress = {int(patch.down), int(patch.across), step_, step_ + 1 == u32(walking_.steps), row_ == 0};
    const Index row = Config::kWalksDown ? patch.down * Index(walking_.down) + row_ : patch.down;
    const Index col = least(patch.across * Index(walking_.steps) + place_, Index(walking_.across));
    tile.rows = cut(row, walking_.tile_m, walking_.m);
    tile.cols = cut(col, walking_.tile_n, walking_.n);
    tile.k_end = walking_.patches.k;
    TiledScheduler<Config>::set_batch(walking_.patches, tile, patch.batch);
    return tile;
  }

 private:
  struct Patch {
    Index down, across, batch;
  };

  // A turn for which no patch is left gets one below the last row.
  AG_DEVICE Patch find_patch(u32 turn) const {
    const auto found = TiledScheduler<Config>::decode(walking_.patches, index_ + turn, member_);
    if (kTurns > 1 && turn && index_ + turn >= Index(walking_.patches.count))
      return {Index(walking_.patches.m)};
    return {Index(found.rows.first), Index(found.cols.first), Index(found.flat_batch)};
  }

  AG_DEVICE void find_patches() {
    AG_UNROLL
    for (int turn = 0; kKeepsPatches && turn < kTurns; ++turn) patches_[turn] = find_patch(turn);
  }

  const Walking<kRank>& walking_;
  Index index_;
  u32 stride_, member_, turn_ = 0, row_ = 0, step_ = 0, place_ = 0;
  Patch patches_[kTurns];
};

}  // namespace anygemm
