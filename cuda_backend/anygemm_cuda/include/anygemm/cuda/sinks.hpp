// Sinks for the CUDA mainloops, which hand on a warp's accumulators in patches of 16 rows:
//   anticipate(tile, thread, threads);  take_patch(tile, row, col, fragments);  finish()
#pragma once

#include "fragments.hpp"

namespace anygemm {

template <class Params, class Epilogue>
struct PatchSink {
  const Params& params;

  // Called before a tile is multiplied. Without it, each patch would wait for its own inputs in turn.
  template <class Tile>
  AG_DEVICE void anticipate(const Tile& tile, u32 thread, u32 threads) const {
    Epilogue::for_each_input(params, [&](const auto& tensor) {
      constexpr int kPerLine = 128 / sizeof(*tensor.data);
      const auto window = tensor.window(tile);
      if (window.lines <= 0 || window.length <= 0) return;
      const u32 lines = window.pitch ? window.lines : 1, across = window.step ? ceil_div(window.length, kPerLine) : 1;
      AG_NO_UNROLL
      for (u32 i = thread; i < lines * across; i += threads) {
        asm volatile("prefetch.global.L1 [%0];" ::"l"(window.address(i / across, i % across * kPerLine)));
      }
    });
  }

  AG_DEVICE void finish() const {}
};

// Straight from the registers, through any portable sink.
template <class Config, class Params, class Epilogue, class Portable = Store<Params, Epilogue>>
class DirectStore : public PatchSink<Params, Epilogue> {
 public:
  using Shared = typename Portable::Shared;

  AG_DEVICE DirectStore(const Params& params, Shared& shared) : PatchSink<Params, Epilogue>{params}, sink_(params, shared) {}

  template <class Tile, class Acc>
  AG_DEVICE void take_patch(const Tile& tile, int row, int col, const Acc* fragments) {
    for_each_span<Config::kPatchN>(tile, row, col, fragments,
                                   [&](const auto& span, const auto& values) { sink_.take(span, values); });
  }

 private:
  Portable sink_;
};

// Gathers a patch of the first output in shared memory. Each warp has buffers of its own, so none waits for another.
template <class Config, class Params, class Epilogue>
class StagingSink : public PatchSink<Params, Epilogue> {
 protected:
  using Patch = SwizzledTile<typename decltype(Params::out0)::Element, 16, Config::kPatchN>;

 public:
  struct Shared {
    Patch patches[Config::kStoringWarps][Config::kStoreBuffers];
  };

  AG_DEVICE StagingSink(const Params& params, Shared& shared)
      : PatchSink<Params, Epilogue>{params}, buffers_(shared.patches[warp_index() % Config::kStoringWarps]) {}

 protected:
  template <class Tile, class Acc>
  AG_DEVICE Patch& stage(const Tile& tile, int row, int col, const Acc* fragments) {
    Patch& patch = buffers_[staged_++ % Config::kStoreBuffers];
    __syncwarp();
    for_each_span<Config::kPatchN>(tile, row, col, fragments, [&](const auto& span, const auto& acc) {
      Epilogue::apply(this->params, span, acc, [&](auto output, const auto& tensor, const auto& values) {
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
    return patch;
  }

 private:
  Patch* buffers_;
  u32 staged_ = 0;
};

// For an output of any alignment. From the registers, one instruction would touch eight rows; from here, one.
template <class Config, class Params, class Epilogue>
struct StagedStore : StagingSink<Config, Params, Epilogue> {
  using StagingSink<Config, Params, Epilogue>::StagingSink;

  template <class Tile, class Acc>
  AG_DEVICE void take_patch(const Tile& tile, int row, int col, const Acc* fragments) {
    constexpr int kAcross = least(32, Config::kPatchN), kDown = 32 / kAcross;
    auto& patch = this->stage(tile, row, col, fragments);
    __syncwarp();
    const auto window = this->params.out0.window(tile);
    const int first_line = lane_index() / kAcross, first = lane_index() % kAcross;
    const int lines = window.lines - row - first_line, length = window.length - col - first;
    auto* to = window.address(row + first_line, col + first);
    AG_UNROLL_BY_8
    for (int line = 0; line < 16; line += kDown, to += kDown * window.pitch) {
      AG_UNROLL
      for (int along = 0; along < Config::kPatchN; along += kAcross) {
        const auto value = load<1>(patch.at(first_line + line, first + along));
        if (line < lines && along < length) store(to + along, value);
      }
    }
  }
};

}  // namespace anygemm
