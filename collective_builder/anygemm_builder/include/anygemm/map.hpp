// The mainloop of helper passes, which multiplies nothing: it hands the sink the elements of `source`.
// That is a copy or a repack; with kSum, the end of a split K, or all of an empty one.
#pragma once

#include "kernel.hpp"

namespace anygemm {

template <class Config>
struct MapMainloop {
  using Shared = Nothing;

  template <class Params, class Scheduler, class Sink>
  AG_DEVICE static void run(const Params& params, const Group& group, Shared&, Scheduler& scheduler, Sink& sink) {
    constexpr int kLanes = Config::kLanes, kDown = Config::kItemsDown, kAcross = Config::kItems / kDown;
    // Neighbouring work-items read neighbouring elements, even if that is down a column.
    const int first_row = Config::kDownFirst ? group.item() % kDown : group.item() / kAcross;
    const int first_col = Config::kDownFirst ? group.item() / kDown : group.item() % kAcross;

    group.await_inputs();
    for (; !scheduler.done(); scheduler.advance()) {
      const auto tile = scheduler.tile();
      for (int row = first_row; row < tile.rows.count; row += kDown) {
        for (int col = first_col * kLanes; col < tile.cols.count; col += kAcross * kLanes) {
          sink.take(Span<decltype(tile), kLanes>{tile, row, col}, read(params, tile, row, col));
        }
      }
    }
  }

 private:
  template <class Params, class Tile>
  AG_DEVICE static auto read(const Params& params, const Tile& tile, int row, int col) {
    auto window = params.source.window(tile);
    if constexpr (Config::kSum) {
      // Always in the same order, so that the result has the same bits on every run. The slices' rows are padded
      // to whole vectors, and with no edge to test for, many loads can be in flight.
      auto sum = zeros<typename decltype(params.source)::Element, Config::kLanes>();
      AG_UNROLL_BY_8
      for (int slice = 0; slice < params.source_slices; ++slice, window.data += params.source.slice_stride) {
        sum = sum + window.template load_inside<Config::kLanes>(row, col);
      }
      return sum;
    } else {
      return window.template load<Config::kLanes>(row, col);
    }
  }
};

}  // namespace anygemm
