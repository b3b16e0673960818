// Sinks for the CUDA mainloops, which hand on a warp's accumulators in patches of 16 rows:
//   start();  anticipate(tile, thread, threads);  fetch(patch);  take(patch, fragments, inputs); send(patch);
//   end_tile(tile, thread, threads, barrier);  finish()
#pragma once

#include "fragments.hpp"

namespace anygemm {

template <class Params, class Epilogue, class Portable>
struct PatchSink {
  const Params& params;
  Portable portable;

  // Called before a tile is multiplied. It brings the epilogue's inputs as near as they fit.
  template <class Tile>
  AG_DEVICE void anticipate(const Tile& tile, u32 thread, u32 threads) const {
    Epilogue::for_each_input(params, [&](const auto& tensor) {
      const auto window = tensor.window(tile);
      constexpr int kPerLine = 128 / sizeof(*window.data);
      if (window.lines <= 0 || window.length <= 0) return;
      const u32 lines = window.pitch ? window.lines : 1,
                across = window.step ? ceil_div(window.length, kPerLine) : 1;
      AG_NO_UNROLL
      for (u32 i = thread; i < lines * across; i += threads) {
        asm volatile("prefetch.global.L1 [%0];" ::"l"(window.address(i / across, i % across * kPerLine)));
      }
    });
  }

  template <class Patch>
  AG_DEVICE auto fetch(const Patch& patch) const {
    struct {
      typename Epilogue::template Inputs<typename Patch::Span> halves[2];
    } inputs;
    inputs.halves[0] = Epilogue::fetch(params, patch.span(0));
    inputs.halves[1] = Epilogue::fetch(params, patch.span(1), &inputs.halves[0]);
    return inputs;
  }

  template <class Patch>
  AG_DEVICE void send(const Patch&) const {}
  AG_DEVICE void start() const {}
  AG_DEVICE void finish() const {}

  template <class... Args>
  AG_DEVICE void end_tile(const Args&... args) const {
    portable.end_tile(args...);
  }
};

// Straight from the registers, through any portable sink.
template <class Params, class Epilogue, class Portable>
struct DirectStore : PatchSink<Params, Epilogue, Portable> {
  using Shared = typename Portable::Shared;

  AG_DEVICE DirectStore(const Params& params, const Group& group, Shared& shared)
      : PatchSink<Params, Epilogue, Portable>{params, Portable(params, group, shared)} {}

  template <class Patch, class Acc, class Inputs>
  AG_DEVICE void take(const Patch& patch, const Acc* fragments, const Inputs& inputs) {
    AG_UNROLL
    for (int half = 0; half < 2; ++half)
      this->portable.take(patch.span(half), patch.values(fragments, half), inputs.halves[half]);
  }
};

}  // namespace anygemm
