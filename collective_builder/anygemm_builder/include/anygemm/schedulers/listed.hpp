// The scheduler for groups whose sizes the builder knows. A tile's batch is its group.
#pragma once

#include "../operands/listed.hpp"

namespace anygemm {

struct ListedTile {
  i32 group, row, col, rows, cols, k;
};

// The builder has listed the tiles in an order that shares the work out evenly.
struct Listing {
  const ListedTile* tiles;
  i64 count;  // of the tiles times the slices of K
  CutOfK cut_of_k;
};

template <class Config>
class ListedScheduler {
 public:
  using Tile = anygemm::Tile<1>;

  template <class Params, class Group>
  AG_DEVICE ListedScheduler(const Params& params, const Group& group)
      : listing_(params.listing), index_(group.id()), stride_(group.count()) {
    group.await_inputs();  // an earlier copy may be writing the list
    read_next();
  }

  AG_DEVICE bool done() const { return index_ >= listing_.count; }

  AG_DEVICE void advance() {
    index_ += stride_;
    read_next();
  }

  AG_DEVICE Tile tile() const {
    Tile tile{{next_.group}, next_.group, 0, {next_.row, next_.rows}, {next_.col, next_.cols}};
    listing_.cut_of_k.template assign_ragged<Config::kSplitsK>(tile, slice_, next_.k);
    return tile;
  }

 private:
  AG_DEVICE void read_next() {
    u32 position = index_;
    if constexpr (Config::kSplitsK) slice_ = listing_.cut_of_k.slices.take_digit(position);
    if (!done()) next_ = listing_.tiles[position];
  }

  const Listing& listing_;
  u32 index_, stride_, slice_ = 0;
  ListedTile next_{};
};

}  // namespace anygemm
