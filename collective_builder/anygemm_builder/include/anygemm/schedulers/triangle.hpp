// The scheduler of a symmetric product. It cuts the result into squares of kSquareDown x kSquareAcross
// clusters, and hands out those on and above the diagonal. The mainloop writes the mirror images too.
#pragma once

#include "../scheduler.hpp"

namespace anygemm {

template <class Config>
class TriangleScheduler {
  static constexpr int kRank = Config::kBatchRank, kClusterSize = Config::kClusterM * Config::kClusterN;
  static constexpr int kDown = Config::kSquareDown, kAcross = Config::kSquareAcross, kBand = 8;

 public:
  using Tile = anygemm::Tile<kRank>;
  using Index = typename TiledScheduler<Config>::Index;

  template <class Params, class Group>
  AG_DEVICE TriangleScheduler(const Params& params, const Group& group)
      : tiling_(params.tiling),
        index_(group.id() / kClusterSize),
        stride_(group.count() / kClusterSize),
        member_(group.id() % kClusterSize) {}

  AG_DEVICE bool done() const { return index_ >= tiling_.count; }
  AG_DEVICE void advance() { index_ += stride_; }
  AG_DEVICE Tile tile() const { return decode(tiling_, index_, member_); }

  AG_DEVICE static Tile decode(const Tiling<kRank>& tiling, Index index, u32 member) {
    const Index part = index % (kDown * kAcross), side = ceil_div<Index>(tiling.across, kAcross);
    index /= kDown * kAcross;
    const Square square = square_at(index % above(side + 1), side);
    return TiledScheduler<Config>::tile_at(tiling, square.row * kDown + part % kDown,
                                           square.col * kAcross + part / kDown, index / above(side + 1),
                                           member);
  }

 private:
  struct Square {
    Index row, col;
  };

  // The squares above the diagonal in the first so many columns.
  AG_DEVICE static Index above(Index cols) { return cols * (cols - 1) / 2; }

  // Bands of columns are walked a row at a time, so that the operands are reused from the cache. The diagonal
  // comes last: on a CPU its squares are half the work, and even out the load.
  AG_DEVICE static Square square_at(Index index, Index side) {
    if (index >= above(side)) return {index - above(side), index - above(side)};
    Index first = 0;
    while (index >= above(first + kBand)) first += kBand;
    index -= above(first);
    const Index width = least<Index>(kBand, side - first);
    if (index < first * width) return {index / width, first + index % width};
    index -= first * width;
    Index col = 1;
    while (index >= col) index -= col++;
    return {first + index, first + col};
  }

  const Tiling<kRank>& tiling_;
  u64 index_;
  u32 stride_, member_;
};

}  // namespace anygemm
