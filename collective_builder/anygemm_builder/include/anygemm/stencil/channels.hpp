// A depthwise filter over adjacent channels, computed directly.
#pragma once

#include "../operands/windows.hpp"

namespace anygemm::stencil {

// A tile's rows are pixels and its columns channels, so a span multiplies a run of x by a run of weights,
// lane by lane. A block is some neighbouring pixels of one line, which share what they read for kTaps taps
// along it.
template <class Config>
struct Channels {
  using Acc = typename Config::Accumulator;
  using Shared = Nothing;
  static constexpr int kLanes = Config::kBlockN, kRows = Config::kBlockM, kTaps = Config::kTaps;
  static constexpr int kAcross = AG_SIMD ? 1 : Config::kTileN / kLanes, kDown = Config::kItems / kAcross;
  // Pixel i and tap t use read i * kStep + t. It is the stride if windows overlap, and otherwise kTaps.
  static constexpr int kStep = Config::kStep, kReads = (kRows - 1) * kStep + kTaps;

  using Run = Vec<Acc, kLanes>;
  // Only short elements are cut into words. A complex run is not laid out element by element.
  template <class T>
  using Held = Fetched<T, kLanes, AG_SIMD || sizeof(T) >= 4 ? kLanes : least<int>(kLanes, 4 / sizeof(T))>;

  template <class Params, class Scheduler, class Sink>
  AG_DEVICE static void run(const Params& params, const Group& group, Shared&, Scheduler& scheduler,
                            Sink& sink) {
    group.await_inputs();
    for (; !scheduler.done() && !stopped<Config>(group); scheduler.advance()) {
      const auto tile = scheduler.tile();
      const int first = group.item() / kAcross * kRows;
      const int end = AG_SIMD ? tile.rows.count : least(first + kRows, tile.rows.count);
      AG_NO_UNROLL
      for (int row = first, count; row < end; row += count) {
        count = params.x.in_one_line(tile, row, least(kRows, end - row));
        const auto pixel = params.x.row(tile, row);
        AG_NO_UNROLL
        for (int col = group.item() % kAcross * kLanes; col < tile.cols.count; col += kAcross * kLanes) {
          Run sums[kRows];
          filter(params, tile, pixel, col, sums);
          if constexpr (AG_SIMD) prefetch(params, sink, tile, pixel, row, col);
          AG_UNROLL
          for (int i = 0; i < kRows; ++i) {
            if (i < count) sink.take(Span<decltype(tile), kLanes>{tile, row + i, col}, sums[i]);
          }
        }
      }
      end_tile<Config>(sink, tile, group);
    }
  }

 private:
  // A CPU's prefetcher cannot follow a block's strides. This fetches what is new to the block after the next.
  template <class Params, class Sink, class Tile, class Pixel>
  AG_DEVICE static void prefetch(const Params& params, const Sink& sink, const Tile& tile, Pixel pixel,
                                 int row, int col) {
    const auto& along = params.x.last_axis();
    const auto* const last_tap =
        pixel.origin + tile.cols.first + col + params.x.column(tile, tile.k_end - 1).offset;
    AG_UNROLL
    for (int i = 2 * kRows; i < 3 * kRows; ++i) {
      AG_PREFETCH(1, last_tap + i * along.stride * along.pitch);
      if constexpr (requires { sink.destination(tile); })
        AG_PREFETCH(1, sink.destination(tile).address(row + i, col));
    }
  }

  template <class Params, class Tile, class Pixel>
  AG_DEVICE static void filter(const Params& params, const Tile& tile, Pixel pixel, int col,
                               Run (&sums)[kRows]) {
    using T = typename decltype(params.x)::Element;
    const auto weights = params.w.matrix(tile).window({0, int(tile.k_end)}, tile.cols);
    const auto& along = params.x.last_axis();
    pixel.origin += tile.cols.first + col;
    AG_UNROLL
    for (auto& sum : sums) sum = zeros<Acc, kLanes>();

    AG_NO_UNROLL
    for (int tap = 0, taps; tap < weights.lines; tap += taps) {
      taps = Config::kWholeChunks ? kTaps
                                  : least<int>(kTaps, along.taps.value - u32(tap) % u32(along.taps.value));
      const auto column = params.x.column(tile, tap);
      Held<T> x[kReads];
      const auto locate = [&](int i) AG_INLINE {
        const i64 further = kStep < kTaps ? i : i / kStep * along.stride + i % kStep * along.dilation;
        return params.x.locate(pixel, column, further);
      };
      const auto read_all = [&](auto inside) AG_INLINE {
        AG_UNROLL
        for (int i = 0; i < kReads; ++i) {
          const Located<T> found = locate(i);
          const Window<T, Config::kAccess> channels{const_cast<T*>(found.address), 0, 1, 1,
                                                    tile.cols.count - col};
          x[i] = inside.value || found.count ? read(channels, 0, 0) : Held<T>{};
        }
      };
      const auto add = [&]() AG_INLINE {
        AG_UNROLL
        for (int t = 0; t < kTaps; ++t) {
          if (t >= taps) continue;  // a zero weight would spread NaNs
          const Run weight = promote<Acc>(read(weights, tap + t, col).values());
          AG_UNROLL
          for (int i = 0; i < kRows; ++i)
            sums[i] = multiply_add(promote<Acc>(x[i * kStep + t].values()), weight, sums[i]);
        }
      };
      // The reads lie on one line, so if both ends are inside the image, all are. That saves a CPU its
      // branches.
      if (AG_SIMD && locate(0).count && locate(kReads - 1).count) {
        read_all(Constant<1>{}), add();
      } else {
        read_all(Constant<0>{}), add();
      }
    }
  }

  template <class T, int kAccess>
  AG_DEVICE static Held<T> read(const Window<T, kAccess>& window, int line, int col) {
    return __builtin_bit_cast(Held<T>, Config::kWholeRuns ? window.template load_inside<kLanes>(line, col)
                                                          : window.template load<kLanes>(line, col));
  }
};

}  // namespace anygemm::stencil
