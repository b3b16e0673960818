// The tensor memory accelerator as a loader and as a sink. It clips at a matrix's edges by itself.
#pragma once

#include "../cuda/fragments.hpp"
#include "ptx.hpp"

namespace anygemm::sm90 {

// A map has three axes: along a line, across the lines, and one that all the batch axes are folded onto.
template <int kBatchRank>
struct TmaTensor {
  TensorMap map;
  i64 box_lines, slice_step, batch_steps[kBatchRank];

  AG_DEVICE int matrix(const Tile<kBatchRank>& tile) const {
    int index = tile.slice * int(slice_step);
    AG_UNROLL
    for (int axis = 0; axis < kBatchRank; ++axis) index += int(tile.batch[axis]) * int(batch_steps[axis]);
    return index;
  }
};

// kSharers blocks of the cluster, kSpacing apart, need the same stage. Each loads a share of its lines for all.
template <class Stage_, int kSharers, int kSpacing>
struct TmaLoader {
  using Stage = Stage_;
  static constexpr int kArrivals = 1;
  static constexpr bool kUsesThreads = false;

  template <class Tensor, class Tile>
  AG_DEVICE static void load(const Tensor& tensor, const Tile& tile, Range rows, Range k, Stage& stage, u32 barrier) {
    const u32 share = kSharers == 1 ? 0 : cluster_member() / kSpacing % kSharers;
    const u32 first_line = share * (Stage::kLines / kSharers);
    const int along = Stage::kAlongK ? k.first : rows.first;
    const int line = (Stage::kAlongK ? rows.first : k.first) + first_line;

    // A matrix with fewer rows than the tile has a shorter box. The rest of the stage reaches no stored result.
    arrive_expecting(barrier, u32(tensor.box_lines) * kSharers * Stage::kLineBytes);
    AG_UNROLL
    for (int block = 0; block < Stage::kLength; block += Stage::kBlockLength) {
      const u32 to = shared_address(&stage) + Stage::plain_offset(first_line, block);
      if constexpr (kSharers == 1) {
        tma_load(to, tensor.map, along + block, line, tensor.matrix(tile), barrier);
      } else {
        constexpr u32 kMembers = ((1 << kSharers * kSpacing) - 1) / ((1 << kSpacing) - 1);
        tma_multicast(to, tensor.map, along + block, line, tensor.matrix(tile), barrier,
                      kMembers << (cluster_member() - share * kSpacing));
      }
    }
  }
};

// Each warp stages its own patches of the first output and sends them off, so no warp waits for another, and the
// writes drain behind the next tile's multiply.
template <class Config, class Params, class Epilogue>
class TmaStore {
  using Patch = SwizzledTile<typename decltype(Params::out0)::Element, 16, Config::kPatchN>;
  static constexpr int kBuffers = Config::kStoreBuffers, kProducerWarps = 4;

 public:
  struct Shared {
    Patch patches[Config::kItems / 32 - kProducerWarps][kBuffers];
  };

  AG_DEVICE TmaStore(const Params& params, Shared& shared)
      : params_(params), shared_(shared), warp_(warp_index() - kProducerWarps) {}

  template <class Tile, class Acc>
  AG_DEVICE void take_patch(const Tile& tile, int row, int col, const Acc* fragments) {
    Patch& patch = shared_.patches[warp_][sent_++ % kBuffers];
    wait_tma_stores<kBuffers - 1>();
    __syncwarp();
    for_each_span<Config::kPatchN>(tile, row, col, fragments, [&](const auto& span, const auto& acc) {
      Epilogue::apply(params_, span, acc, [&](auto output, const auto& tensor, const auto& values) {
        if constexpr (decltype(output)::value == 0) {
          AG_UNROLL
          for (int lane = 0; lane < span.kLanes; lane += 2) {
            store<2>(patch.at(span.row - row, span.col - col + span.offset(lane)), slice<2>(values, lane));
          }
        } else {
          span.store(tensor, values);
        }
      });
    });
    fence_async_proxy();
    __syncwarp();
    if (lane_index() == 0) {
      const auto& out = params_.out0_map;
      tma_store(out.map, tile.cols.first + col, tile.rows.first + row, out.matrix(tile), shared_address(&patch));
    }
  }

  // Shared memory must outlive the stores that read it.
  AG_DEVICE void finish() { wait_tma_stores<0>(); }

 private:
  const Params& params_;
  Shared& shared_;
  u32 warp_, sent_ = 0;
};

}  // namespace anygemm::sm90
