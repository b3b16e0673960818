// The tensor memory accelerator as a loader. It clips at a matrix's edges by itself: loads to
// the element, but stores only to 16 bytes.
#pragma once

#include "ptx.hpp"

namespace anygemm::sm90 {

// A map has three axes: along a line, across the lines, and one that all the batch axes are folded onto.
template <int kBatchRank>
struct TmaTensor {
  TensorMap map;
  i64 box_lines;
  i64 streamed;  // whether it is used too briefly to be worth what it would push out of L2
  i64 slice_step, batch_steps[kBatchRank];

  AG_DEVICE int matrix(const Tile<kBatchRank>& tile) const {
    int index = tile.slice * int(slice_step);
    AG_UNROLL
    for (int axis = 0; axis < kBatchRank; ++axis) index += int(tile.batch[axis]) * int(batch_steps[axis]);
    return index;
  }
};

// kSharers blocks of the cluster, kSpacing apart, need the same stage. Each loads a share of its lines for
// all. With two products, the stage's first rows come from the tensor, and its others from `tensor.second`.
template <class Stage_, int kSharers, int kSpacing, int kProducts = 1>
struct TmaLoader {
  using Stage = Stage_;
  static constexpr int kArrivals = 1;
  static constexpr bool kUsesThreads = false;

  template <class Tensor>
  AG_DEVICE static void start(const Tensor& tensor) {
    prefetch_map(tensor.map);
  }

  template <class Tensor, class Tile>
  AG_DEVICE static auto open(const Tensor& tensor, const Tile& tile, Range rows, u32) {
    return [&tensor, &tile, rows](Range k, Stage& stage, u32 barrier)
               AG_INLINE { load(tensor, tile, rows, k, stage, barrier); };
  }

  // TMA loads whole slabs, and pads with zeros only past the end of the tensor. So where a tile's K ends
  // sooner, `threads` threads clear the stage from `depth` on, once it has arrived.
  AG_DEVICE static void clear_past(int depth, Stage& stage, u32 thread, u32 threads) {
    constexpr u32 kRows = Stage::kAlongK ? Stage::kLines : Stage::kLength;
    constexpr u32 kDepth = Stage::kAlongK ? Stage::kLength : Stage::kLines;
    AG_NO_UNROLL
    for (u32 i = depth * kRows + thread; i < kDepth * kRows; i += threads) {
      const u32 k = i / kRows, row = i % kRows;
      *(Stage::kAlongK ? stage.at(row, k) : stage.at(k, row)) = typename Stage::Element{};
    }
  }

 protected:
  // Which share of the lines this block loads, and a bit for each block that gets them.
  AG_DEVICE static u32 share() { return kSharers == 1 ? 0 : cluster_member() / kSpacing % kSharers; }
  AG_DEVICE static u16 sharers() {
    constexpr u32 kMembers = ((1 << kSharers * kSpacing) - 1) / ((1 << kSpacing) - 1);
    return kSharers == 1 ? 1 : kMembers << (cluster_member() - share() * kSpacing);
  }

 private:
  // One product's part of the stage.
  static constexpr int kLines = Stage::kLines / (Stage::kAlongK ? kProducts : 1);
  static constexpr int kLength = Stage::kLength / (Stage::kAlongK ? 1 : kProducts);

  template <class Tensor, class Tile>
  AG_DEVICE static void load(const Tensor& tensor, const Tile& tile, Range rows, Range k, Stage& stage,
                             u32 barrier) {
    // A matrix with fewer rows than the tile has a shorter box. The rest of the stage reaches no stored
    // result.
    arrive_expecting(
        barrier, u32(tensor.box_lines) * kSharers * kLength * kProducts * sizeof(typename Stage::Element));
    load_product(tensor, tile, rows, k, shared_address(&stage), barrier);
    if constexpr (kProducts == 2) {
      constexpr u32 kSecond =
          Stage::kAlongK ? Stage::plain_offset(kLines, 0) : Stage::plain_offset(0, kLength);
      load_product(tensor.second, tile, rows, k, shared_address(&stage) + kSecond, barrier);
    }
  }

  template <class Tensor, class Tile>
  AG_DEVICE static void load_product(const Tensor& tensor, const Tile& tile, Range rows, Range k, u32 start,
                                     u32 barrier) {
    const u32 first_line = share() * (kLines / kSharers);
    const int line = (Stage::kAlongK ? rows.first : k.first) + first_line;
    AG_UNROLL
    for (int block = 0; block < kLength; block += Stage::kBlockLength) {
      const u32 to = start + Stage::plain_offset(first_line, block);
      const int along =
          (int(Stage::kAlongK ? k.first : rows.first) + block) * kMapElements<typename Stage::Element>;
      if constexpr (kSharers == 1) {
        tma_load(to, tensor.map, along, line, tensor.matrix(tile), tensor.streamed, barrier);
      } else {
        tma_multicast(to, tensor.map, along, line, tensor.matrix(tile), tensor.streamed, barrier, sharers());
      }
    }
  }
};

}  // namespace anygemm::sm90
