// Convolutions whose groups are narrow, computed some whole lines of one image at a time.
#pragma once

#include "patch.hpp"

namespace anygemm::stencil {

// A convolution's weights, where the caller has them. Taps are counted line by line.
template <class T>
struct Filters {
  const T* data;
  i32 filter_stride, tap_stride, channel_stride, count;
};

// A tile's rows are the pixels of those lines, its columns the filters of some groups, and its batch the
// image. The `Filter` keeps those groups' weights, and sums over the patch that the tile reads. It hands on
// its sums through outlet(row, col), which makes one of the `put` functions below.
template <class Config, class Filter>
struct Lines {
  using Acc = typename Config::Accumulator;
  static constexpr int kRun = Config::kRun, kSumsPitch = Config::kSumsPitch;
  static constexpr int kStages = Config::kStages;  // with two, the next patch arrives while this one is read
  // Where a filter's work-items do not hold neighbours in the result, the sums are regrouped for the sink.
  static constexpr bool kRegroups = kSumsPitch > 0;

  struct Shared {
    Patch<Config> patches[kStages];
    typename Filter::Shared filter;
    alignas(16) Acc sums[kRegroups ? Config::kTileM * kSumsPitch : 1];
  };

  template <class Params, class Scheduler, class Sink>
  AG_DEVICE static void run(const Params& params, const Group& group, Shared& shared, Scheduler& scheduler,
                            Sink& sink) {
    const auto fill_ahead = [&](int stage) AG_INLINE {
      if (kStages > 1 && !scheduler.done())
        shared.patches[stage].fill(params.x, scheduler.tile(), group, []() AG_INLINE {});
    };
    AG_ASSUME(group.item() < Config::kItems);
    for (auto& patch : shared.patches) patch.clear_margins(group.item());
    group.await_inputs();
    fill_ahead(0);

    Filter filter(group, shared.filter);
    for (int loaded = -1, stage = 0; !scheduler.done() && !stopped<Config>(group);) {
      const auto tile = scheduler.tile();
      const bool has_weights = loaded == int(tile.cols.first);
      // What the last tile read may still be in use, unless its sums have waited at a barrier.
      if (!kRegroups && loaded >= 0 && (kStages == 1 || !has_weights)) group.barrier();
      const auto load_weights = [&]() AG_INLINE {
        if (!has_weights) filter.load(params.w, loaded = tile.cols.first);
      };
      Patch<Config>& patch = shared.patches[stage];
      if constexpr (kStages > 1) {
        load_weights();
        patch.await(group);
        scheduler.advance();
        fill_ahead(stage ^= 1);
      } else {
        patch.fill(params.x, tile, group, load_weights);
        patch.await(group);
      }

      filter.apply(patch, tile, [&](int row, int col) AG_INLINE {
        if constexpr (kRegroups) {
          return to_memory(shared.sums + (row * kSumsPitch + col));
        } else {
          return to_sink(sink, tile, row, col);
        }
      });
      if constexpr (kRegroups) {
        group.barrier();
        drain(shared, tile, group.item(), sink);
      }
      end_tile<Config>(sink, tile, group);
      if constexpr (kStages == 1) scheduler.advance();
    }
  }

 private:
  // Each of these two makes a function put(below, sums), for the sums that lie so many rows below a corner.
  AG_DEVICE static auto to_memory(Acc* corner) {
    return [corner]<int N>(int below, const Vec<Acc, N>& sums)
               AG_INLINE { store<least(N, 4)>(corner + below * kSumsPitch, sums); };
  }

  // Its spans must start inside the tile.
  template <class Tile, class Sink>
  AG_DEVICE static auto to_sink(Sink& sink, const Tile& tile, int row, int col) {
    return [&sink, &tile, row, col](int below, const Vec<Acc, kRun>& sums) AG_INLINE {
      // If the tile ends with the span, the compiler can see that no access crosses its edge.
      Tile part = tile;
      if constexpr (Config::kWholeRuns) part.rows.count = row + below + 1, part.cols.count = col + kRun;
      sink.take(Span<Tile, kRun>{part, row + below, col}, sums);
    };
  }

  // Neighbouring work-items take runs that are neighbours in the result.
  template <class Tile, class Sink>
  AG_DEVICE static void drain(const Shared& shared, const Tile& tile, u32 item, Sink& sink) {
    constexpr u32 kAcross = Config::kTileN / kRun, kRows = Config::kTileM;
    const auto read = [&](int row, int col) AG_INLINE {
      return load<kRun, least(kRun, 4)>(shared.sums + (row * kSumsPitch + col));
    };
    if constexpr (Config::kRowMajor && Config::kItems % kAcross == 0) {
      const int col = item % kAcross * kRun;
      if (col >= tile.cols.count) return;
      const auto put = to_sink(sink, tile, 0, col);
      AG_NO_UNROLL
      for (int row = item / kAcross; row < tile.rows.count; row += Config::kItems / kAcross)
        put(row, read(row, col));
    } else {
      AG_NO_UNROLL
      for (u32 i = item; i < kRows * kAcross; i += Config::kItems) {
        const int row = Config::kRowMajor ? i / kAcross : i % kRows;
        const int col = (Config::kRowMajor ? i % kAcross : i / kRows) * kRun;
        if (row < tile.rows.count && col < tile.cols.count) to_sink(sink, tile, row, col)(0, read(row, col));
      }
    }
  }
};

}  // namespace anygemm::stencil
