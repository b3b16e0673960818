// Convolutions with too few channels to fill a tile of a matrix product, computed a plane at a time.
#pragma once

#include "../kernel.hpp"
#include "../operands/border.hpp"

namespace anygemm::stencil {

// What lies across the planes: the input channels, and the taps along a third axis.
struct Layers {
  i64 channels, x_channel_stride, w_channel_stride;
  i64 taps, size, stride, dilation, padding, x_pitch, w_pitch;
  i64 top, left, dilation_y, dilation_x;  // of the plane itself: its padding, and the distance between taps
};

// A tile is a rectangle of one output channel, and its batch is (image, depth, group, filter). The patch of x
// that it needs passes through work-group memory, a layer and a chunk of kTapsY x kTapsX taps at a time. With
// the chunk unrolled, each value that a work-item reads serves all the taps and rows that want it.
template <class Config>
struct Planes {
  using Acc = typename Config::Accumulator;
  static constexpr int kLanes = Config::kLanes, kRuns = Config::kBlockN / kLanes, kRows = Config::kBlockM;
  static constexpr int kTapsY = Config::kTapsY, kTapsX = Config::kTapsX, kStrideX = Config::kStrideX;
  static constexpr int kAcross = AG_SIMD ? 1 : Config::kTileN / Config::kBlockN,
                       kDown = Config::kItems / kAcross;
  static constexpr int kHeight =
      (Config::kTileM - 1) * Config::kStrideY + (kTapsY - 1) * Config::kDilationY + 1;
  static constexpr int kHalo = (kTapsX - 1) * Config::kDilationX / kStrideX;
  static constexpr int kWidth = Config::kTileN + ceil_div(kHalo, kLanes) * kLanes,
                       kSpanned = kWidth * kStrideX;

  using Sums = Vec<Acc, kLanes>[kRows][kRuns];

  // Columns are sorted by their remainder over the stride, so that neighbouring outputs read neighbours.
  struct Shared {
    alignas(AG_SIMD ? 64 : 16) Acc patch[kHeight][kStrideX][kWidth];
    alignas(16) Acc weights[kTapsY][kTapsX];
    // A lone work-item takes the tile's blocks one after another.
    If<AG_SIMD, Sums[Config::kTileM / kRows][Config::kTileN / Config::kBlockN], Nothing> sums;
  };

  template <class Params, class Scheduler, class Sink>
  AG_DEVICE static void run(const Params& params, const Group& group, Shared& shared, Scheduler& scheduler,
                            Sink& sink) {
    group.await_inputs();
    for (; !scheduler.done(); scheduler.advance()) {
      const auto tile = scheduler.tile();
      Sums own;
      const auto each_block = [&](auto visit) AG_INLINE {
        if constexpr (AG_SIMD) {
          for (int row = 0; row < tile.rows.count; row += kRows) {
            for (int col = 0; col < tile.cols.count; col += Config::kBlockN)
              visit(row, col, shared.sums[row / kRows][col / Config::kBlockN]);
          }
        } else {
          visit(group.item() / kAcross * kRows, group.item() % kAcross * kLanes, own);
        }
      };

      each_block([&](int, int, Sums& sums)
                     AG_INLINE { each([&](int i, int j) AG_INLINE { sums[i][j] = zeros<Acc, kLanes>(); }); });
      each_chunk(params, tile, [&](const auto x, const auto w, i64 top, i64 left) AG_INLINE {
        if (stopped<Config>(group)) return;
        if constexpr (!AG_SIMD) group.barrier();
        fill(params, shared, x, w, top, left, tile, group);
        if constexpr (!AG_SIMD) group.barrier();
        each_block([&](int row, int col, Sums& sums)
                       AG_INLINE { accumulate(shared, row, col, w.lines, w.length, sums); });
      });
      if (stopped<Config>(group)) return;
      each_block([&](int row, int col, Sums& sums) AG_INLINE {
        each([&](int i, int j) AG_INLINE {
          sink.take(Span<decltype(tile), kLanes>{tile, row + i, col + j * kAcross * kLanes}, sums[i][j]);
        });
      });
      end_tile<Config>(sink, tile, group);
    }
  }

 private:
  template <class Visit>
  AG_DEVICE static void each(Visit visit) {
    AG_UNROLL
    for (int i = 0; i < kRows * kRuns; ++i) visit(i / kRuns, i % kRuns);
  }

  // Calls visit(plane of x, window of weights, the patch's top, its left).
  template <class Params, class Tile, class Visit>
  AG_DEVICE static void each_chunk(const Params& params, const Tile& tile, Visit visit) {
    const Layers& layers = params.layers;
    AG_NO_UNROLL
    for (i64 channel = 0; channel < layers.channels; ++channel) {
      AG_NO_UNROLL
      for (i64 tap = 0; tap < layers.taps; ++tap) {
        const i64 depth = tile.batch[1] * layers.stride + tap * layers.dilation - layers.padding;
        auto x = params.x.matrix(tile);
        auto w = params.w.matrix(tile);
        x.data += channel * layers.x_channel_stride + depth * layers.x_pitch;
        w.data += channel * layers.w_channel_stride + tap * layers.w_pitch;
        if (u64(depth) >= u64(layers.size)) x.lines = 0;
        AG_NO_UNROLL
        for (int y = 0; y < (Config::kWholeFilter ? 1 : w.lines); y += kTapsY) {
          AG_NO_UNROLL
          for (int t = 0; t < (Config::kWholeFilter ? 1 : w.length); t += kTapsX) {
            visit(x,
                  w.window({y, int(least<i64>(kTapsY, w.lines - y))},
                           {t, int(least<i64>(kTapsX, w.length - t))}),
                  tile.rows.first * Config::kStrideY + y * layers.dilation_y - layers.top,
                  tile.cols.first * kStrideX + t * layers.dilation_x - layers.left);
          }
        }
      }
    }
  }

  // Copies the patch whose corner is at (top, left) in the plane x, and the weights.
  template <class Params, class Plane, class Weights, class Tile>
  AG_DEVICE static void fill(const Params& params, Shared& shared, const Plane& x, const Weights& w, i64 top,
                             i64 left, const Tile& tile, const Group& group) {
    // The tile's blocks read only this much of the patch.
    const int spare_rows = Config::kTileM - ceil_div(tile.rows.count, kRows) * kRows;
    const int spare_cols = Config::kTileN - ceil_div(tile.cols.count, Config::kBlockN) * Config::kBlockN;
    const Range rows{top, kHeight - spare_rows * Config::kStrideY};
    const Range cols{left, kSpanned - spare_cols * kStrideX};
    if constexpr (AG_SIMD) {
      fill_alone(params, shared, x, rows, cols);
    } else {
      fill_together(shared, x, top, left, group.item());
      if constexpr (requires { params.border; }) fill_border(params, shared, x, rows, cols, group);
    }
    for (u32 tap = group.item(); tap < kTapsY * kTapsX; tap += Config::kItems)
      store(&shared.weights[tap / kTapsX][tap % kTapsX],
            promote<Acc>(w.template gather<1>(tap / kTapsX, tap % kTapsX)));
  }

  // The part of `wanted` that lies in [0, size), counted from the start of `wanted`.
  AG_DEVICE static Range inside(Range wanted, i64 size) {
    const int first = least<i64>(greatest<i64>(-wanted.first, 0), wanted.count);
    return {first, int(least<i64>(greatest<i64>(size - wanted.first, first), wanted.count)) - first};
  }

  template <class Values>
  AG_DEVICE static void write(Shared& shared, int row, u32 col, const Values& values) {
    store(&shared.patch[row][col % kStrideX][col / kStrideX], promote<Acc>(values));
  }

  // A lone work-item copies a line at a time. A line of the border is copied from the line that it repeats.
  template <class Params, class Plane>
  AG_DEVICE static void fill_alone(const Params& params, Shared& shared, const Plane& x, Range rows,
                                   Range cols) {
    const Range copied = inside(cols, x.length);
    for (int row = 0; row < rows.count; ++row) {
      i64 line = rows.first + row;
      if constexpr (requires { params.border; }) line = params.border.source(line, x.lines);
      const auto pixels = x.window({line, 1}, cols);
      const int first = copied.first, end = first + (u64(line) < u64(x.lines) ? copied.count : 0);
      int col = first;
      for (; kStrideX == 1 && col + kLanes <= end; col += kLanes)
        write(shared, row, col, pixels.template load_inside<kLanes>(0, col));
      AG_NO_UNROLL
      for (; col < end; ++col) write(shared, row, col, load<1>(pixels.address(0, col)));
      AG_NO_UNROLL
      for (; col < cols.count; ++col) write(shared, row, col, outside(params, x, line, cols.first + col));
      AG_NO_UNROLL
      for (col = 0; col < first; ++col) write(shared, row, col, outside(params, x, line, cols.first + col));
    }
  }

  // All of a work-item's loads are in flight together. What lies outside the plane is written as zeros.
  template <class T, int kAccess>
  AG_DEVICE static void fill_together(Shared& shared, const Matrix<T, kAccess>& x, i64 top, i64 left,
                                      u32 item) {
    constexpr int kTall = ceil_div(kHeight, kDown), kLong = ceil_div(kSpanned, kAcross);
    const auto holds = [](Range range, int index)
                           AG_INLINE { return u32(index - int(range.first)) < u32(range.count); };
    const Range rows = inside({top, kHeight}, x.lines), cols = inside({left, kSpanned}, x.length);
    const auto window = x.window({top, kHeight}, {left, kSpanned});
    Vec<T, 1> held[kTall][kLong];
    const auto each_element = [&](auto visit) AG_INLINE {
      AG_UNROLL
      for (int i = 0; i < kTall * kLong; ++i)
        visit(item / kAcross + i / kLong * kDown, item % kAcross + i % kLong * kAcross,
              held[i / kLong][i % kLong]);
    };
    AG_ASSUME(item < Config::kItems);
    each_element([&](int row, int col, auto& value) AG_INLINE {
      value = holds(rows, row) & holds(cols, col) ? load<1>(window.address(row, col)) : zeros<T, 1>();
    });
    each_element([&](u32 row, u32 col, auto& value) AG_INLINE {
      if (row < kHeight && col < kSpanned) write(shared, row, col, value);
    });
  }

  // Few patches cross an edge. In those, the work-items share out the zeros, and replace them.
  template <class Params, class Plane>
  AG_DEVICE static void fill_border(const Params& params, Shared& shared, const Plane& x, Range rows,
                                    Range cols, const Group& group) {
    const Range lines = inside(rows, x.lines), pixels = inside(cols, x.length);
    // Those at both ends of every line are counted first, and then those above and below the plane.
    const u32 ends = cols.count - pixels.count, beside = rows.count * ends;
    const u32 count = beside + (rows.count - lines.count) * pixels.count;
    if (count == 0) return;
    const auto skipping = [](Range skipped, int index)
                              AG_INLINE { return index < skipped.first ? index : index + skipped.count; };
    group.barrier();
    AG_NO_UNROLL
    for (u32 i = group.item(); i < count; i += Config::kItems) {
      const int row = i < beside ? i / ends : skipping(lines, (i - beside) / pixels.count);
      const int col = i < beside ? skipping(pixels, i % ends) : pixels.first + (i - beside) % pixels.count;
      write(shared, row, col, outside(params, x, rows.first + row, cols.first + col));
    }
  }

  // The value of a place outside the plane x.
  template <class Params, class Plane>
  AG_DEVICE static Vec<Acc, 1> outside(const Params& params, const Plane& x, i64 line, i64 col) {
    if constexpr (requires { params.border; }) {
      const Border& border = params.border;
      if (border.is_filled()) return border.fill_value<Acc>();
      const i64 source = border.source_element<Config::kInterleaved>(col, x.length);
      return promote<Acc>(load<1>(x.window({border.source(line, x.lines), 1}, {source, 1}).data));
    } else {
      return zeros<Acc, 1>();
    }
  }

  AG_DEVICE static void accumulate(const Shared& shared, int row, int col, int taps_y, int taps_x,
                                   Sums& sums) {
    Sums local;
    each([&](int i, int j) AG_INLINE { local[i][j] = sums[i][j]; });
    AG_UNROLL
    for (int tap = 0; tap < kTapsY * kTapsX; ++tap) {
      const int y = tap / kTapsX, x = tap % kTapsX, shift = x * Config::kDilationX;
      if (!Config::kWholeFilter && (y >= taps_y || x >= taps_x)) continue;  // a zero weight would spread NaNs
      each([&](int i, int j) AG_INLINE {
        const Acc* line =
            shared.patch[(row + i) * Config::kStrideY + y * Config::kDilationY][shift % kStrideX];
        local[i][j] = multiply_add(shifted(line + col + j * kAcross * kLanes, shift / kStrideX),
                                   shared.weights[y][x], local[i][j]);
      });
    }
    each([&](int i, int j) AG_INLINE { sums[i][j] = local[i][j]; });
  }

  // Without SIMD, only aligned runs are read, and the compiler shares them between the taps.
  AG_DEVICE static Vec<Acc, kLanes> shifted(const Acc* aligned, int shift) {
    if constexpr (AG_SIMD) return load<kLanes>(aligned + shift);
    Vec<Acc, kLanes> values;
    AG_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) {
      const int at = shift + lane;
      values.set(lane, load<kLanes, kLanes>(aligned + at / kLanes * kLanes)[at % kLanes]);
    }
    return values;
  }
};

}  // namespace anygemm::stencil
