// The scheduler for groups that are stacked along K, as in the gradient of stacked groups' weights. Every
// group has the same tiles. Where its K ends is known only to the device.
#pragma once

#include "../kernel.hpp"

namespace anygemm {

template <class Ends>
struct Segments : Tiling<1> {
  Ends ends;
};

template <class Config>
class SegmentScheduler : public TiledScheduler<Config> {
 public:
  using Tile = anygemm::Tile<1>;

  template <class Params, class Group>
  AG_DEVICE SegmentScheduler(const Params& params, const Group& group)
      : TiledScheduler<Config>(params, group), segments_(params.tiling) {
    group.await_inputs();  // an earlier kernel may be writing the ends
  }

  // An end that falls back or overruns is clamped. An empty group, or slice of one, is a sum of nothing.
  AG_DEVICE Tile tile() const {
    Tile tile = TiledScheduler<Config>::tile();
    const i64 begin = tile.batch[0] ? end_of(tile.batch[0] - 1) : 0, end = end_of(tile.batch[0]);
    u64 depth = greatest<i64>(end - begin, 0);
    if constexpr (Config::kSplitsK) depth = ceil_div(depth, 64 * segments_.cut_of_k.slices.value) * 64;
    tile.k_begin = begin + tile.slice * depth;
    tile.k_end = least<i64>(tile.k_begin + depth, end);
    if (tile.k_begin >= tile.k_end) tile.k_begin = tile.k_end = 0;
    return tile;
  }

 private:
  AG_DEVICE i64 end_of(i64 group) const {
    const auto& ends = segments_.ends.first;
    return least(greatest<i64>(ends.data[group * ends.pitch], 0), ends.length);
  }

  const Segments<Tensor<typename Config::Offset, 1, 1>>& segments_;
};

}  // namespace anygemm
