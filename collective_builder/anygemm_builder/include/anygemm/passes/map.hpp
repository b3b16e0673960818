// The mainloop of helper passes, which multiplies nothing: it hands the sink the elements of `source`.
// That is a copy or a repack; with kSum, the end of a split K; and with kEmpty, all of an empty one.
#pragma once

#include "../kernel.hpp"

namespace anygemm {

template <class Config>
struct MapMainloop {
  using Shared = Nothing;

  template <class Params, class Scheduler, class Sink>
  AG_DEVICE static void run(const Params& params, const Group& group, Shared&, Scheduler& scheduler,
                            Sink& sink) {
    constexpr int kLanes = Config::kLanes, kRun = Config::kRun, kDown = Config::kItemsDown,
                  kAcross = Config::kItems / kDown;
    // Neighbouring work-items read neighbouring elements, even if that is down a column. But then only 16
    // do, so that a sub-group also writes two neighbouring runs, which fill a sector of memory.
    constexpr int kTogether = Config::kDownFirst ? least(16, kDown) : 1;
    const int first_row = group.item() / (kTogether * kAcross) * kTogether + group.item() % kTogether;
    const int first_col = group.item() / kTogether % kAcross;

    for (; !scheduler.done() && !stopped<Config>(group); scheduler.advance()) {
      const auto tile = scheduler.tile();
      group.await_inputs();  // as late as possible: these passes are mostly start-up
      AG_NO_UNROLL
      for (int row = first_row; row < tile.rows.count; row += kDown) {
        AG_NO_UNROLL
        for (int col = first_col * kRun; col < tile.cols.count; col += kAcross * kLanes) {
          const Span<decltype(tile), kLanes, kRun, kAcross * kRun> span{tile, row, col};
          if constexpr (Config::kEmpty) {
            sink.take(span, zeros<typename decltype(params.source)::Element, kLanes>());
          } else if constexpr (Config::kSum) {
            sink.take(span, sum_slices(params, span));
          } else {
            auto stored = tile;  // a copy may be wider than its source, and is padded with zeros
            stored.cols.count = least<i64>(tile.cols.count, params.source.first.length - tile.cols.first);
            sink.take(span, decltype(span){stored, row, col}.fetch(params.source).values());
          }
        }
      }
      end_tile<Config>(sink, tile, group);
    }
  }

 private:
  // Always in the same order, so that the result has the same bits on every run. The slices' rows are padded
  // to whole vectors, and with no edge to test for, many loads can be in flight.
  template <class Params, class Span>
  AG_DEVICE static auto sum_slices(const Params& params, const Span& span) {
    static_assert(Config::kRun == Config::kLanes);
    auto window = params.source.window(span.tile);
    const auto zero = zeros<typename decltype(params.source)::Element, Config::kLanes>();
    auto sum = zero;
    constexpr int kInFlight = AG_SIMD ? 1 : 16;
    for (int left = params.source_slices; left > 0; left -= kInFlight) {
      decltype(sum) parts[kInFlight];
      AG_UNROLL
      for (int i = 0; i < kInFlight; ++i, window.data += params.source.slice_stride) {
        parts[i] = i < left ? window.template load_inside<Config::kLanes>(span.row, span.col) : zero;
      }
      AG_UNROLL
      for (const auto& part : parts) sum = sum + part;
    }
    return sum;
  }
};

}  // namespace anygemm
