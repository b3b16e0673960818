// Stream-K: every work-group gets the same number of slabs, however many tiles there are.
//
// Whole waves of tiles come first. The slabs of the rest, between one wave and two, are laid end to end and
// cut into equal shares. So a tile may lie in two shares. The first work-group begins with it, and hands its
// sums over. The second ends with it, and carries on from those sums. The terms are thus added in the same
// order as in a tile that is not shared, and the result has the same bits.
#pragma once

#include "triangle.hpp"

namespace anygemm {

template <class Tiling>
struct Stream : Tiling {
  char* relay;           // where the sums wait
  u64 whole;             // the clusters in the whole waves
  u64 share, remainder;  // in slabs; the first `remainder` shares have one more
  Divisor slabs;         // of one tile
};

template <class Config>
class StreamScheduler {
  static constexpr int kClusterSize = Config::kClusterM * Config::kClusterN;
  using Order = If<kMirrors<Config>, TriangleScheduler<Config>, TiledScheduler<Config>>;

 public:
  using Tile = typename Order::Tile;

  template <class Params, class Group>
  AG_DEVICE StreamScheduler(const Params& params, const Group& group)
      : stream_(params.tiling),
        index_(group.id() / kClusterSize),
        stride_(group.count() / kClusterSize),
        member_(group.id() % kClusterSize),
        begin_(share_start(index_)),
        end_(share_start(index_ + 1)) {}

  AG_DEVICE bool done() const { return end_ <= begin_; }

  AG_DEVICE Tile tile() const {
    const bool is_whole = index_ < u32(stream_.whole);
    u32 number = end_ - 1;
    const u32 last = stream_.slabs.take_digit(number), count = least(last + 1, end_ - begin_);
    Tile tile = Order::decode(stream_, is_whole ? index_ : u32(stream_.whole) + number, member_);
    if (!is_whole) {
      tile.k_begin = i64(last + 1 - count) * Config::kTileK;
      tile.k_end = least(i64(last + 1) * Config::kTileK, stream_.k);
    }
    return tile;
  }

  // A share is taken from its end backwards.
  AG_DEVICE void advance() {
    if (index_ < u32(stream_.whole)) {
      index_ += stride_;
    } else {
      u32 number = end_ - 1;
      end_ -= stream_.slabs.take_digit(number) + 1;
    }
  }

  AG_DEVICE bool resumes(const Tile& tile) const { return tile.k_begin > 0; }
  AG_DEVICE bool hands_over(const Tile& tile) const { return tile.k_end < stream_.k; }
  AG_DEVICE char* relay() const { return stream_.relay; }

 private:
  AG_DEVICE u32 share_start(u32 index) const {
    return index * u32(stream_.share) + least<u32>(index, stream_.remainder);
  }

  const Stream<Tiling<Config::kBatchRank>>& stream_;
  u32 index_, stride_, member_, begin_, end_;
};

}  // namespace anygemm
