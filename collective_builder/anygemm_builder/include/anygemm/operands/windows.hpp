// The operand of a convolution: a row is an output pixel, and k counts the filter's taps and, within each,
// the channels. The matrix exists only as this arithmetic.
#pragma once

#include "../kernel.hpp"

namespace anygemm {

// A tile's first batch axis is the group. Any others lead its rows in counting the pixels.
template <class T, int kAccess_, int kRank, bool kWide, int kBatchRank>
struct WindowOperand {
  using Element = T;
  using Coordinate = If<kWide, i64, i32>;
  using Index = Unsigned<Coordinate>;
  using Tile = anygemm::Tile<kBatchRank>;
  static constexpr int kAccess = kAccess_;
  static constexpr bool kAlongK = true, kRereads = true;

  struct Axis {
    i64 size, stride, dilation, padding, pitch;
    Divisor outputs, taps;
  };

  const T* data;
  i64 image_stride, group_stride, step;
  i64 rows, pixels;  // of one matrix of the batch, and of one group
  i64 joins_taps;    // whether the last axis's taps follow on from each other in memory
  Divisor channels;
  Axis axes[kRank];

  struct Row {
    const T* origin;
    Coordinate corner[kRank];
  };

  struct Column {
    i64 offset;
    Coordinate shift[kRank];
    int count, channel;
  };

  // The number, among those of all the images, of the output pixel in a row of the tile's matrix.
  AG_DEVICE Index pixel(const Tile& tile, i64 row) const {
    return tile.flat_batch * rows - tile.batch[0] * pixels + row;
  }

  // Takes one axis off a pixel's number, and returns where its window starts along that axis.
  AG_DEVICE Coordinate take_corner(int axis, Index& pixel) const {
    return axes[axis].outputs.take_digit(pixel) * Index(axes[axis].stride) - Index(axes[axis].padding);
  }

  AG_DEVICE Row row(const Tile& tile, int index) const {
    Index pixel = this->pixel(tile, tile.rows.first + index);
    Row row;
    i64 offset = tile.batch[0] * group_stride;
    AG_UNROLL
    for (int i = kRank - 1; i >= 0; --i) {
      row.corner[i] = take_corner(i, pixel);
      offset += row.corner[i] * axes[i].pitch;
    }
    row.origin = data + (offset + i64(pixel) * image_stride);
    if (index >= tile.rows.count) row.corner[0] = axes[0].size;  // from where no tap is inside
    return row;
  }

  AG_DEVICE Column column(const Tile& tile, i64 k) const {
    Index tap = k;
    Column column;
    column.channel = channels.take_digit(tap);
    column.count = greatest(0, tile.depth_at(k, channels.value - column.channel));
    column.offset = column.channel * (kAccess ? 1 : step);
    AG_UNROLL
    for (int i = kRank - 1; i >= 0; --i) {
      column.shift[i] = (i ? axes[i].taps.take_digit(tap) : tap) * Index(axes[i].dilation);
      column.offset += column.shift[i] * axes[i].pitch;
    }
    return column;
  }

  // The element, or the one that is `further` along the input's last axis.
  AG_DEVICE Located<T> locate(const Row& row, const Column& column, Coordinate further = 0) const {
    bool inside = true;
    AG_UNROLL
    for (int i = 0; i < kRank; ++i) {
      const Index at = Index(row.corner[i]) + Index(column.shift[i]) + Index(i == kRank - 1 ? further : 0);
      inside &= at < Index(axes[i].size);
    }
    return {row.origin + column.offset + further * last_axis().pitch, inside ? column.count : 0};
  }

  // Whether a window has no padding in it.
  AG_DEVICE bool is_inside(const Row& row) const {
    bool inside = true;
    AG_UNROLL
    for (int i = 0; i < kRank; ++i) {
      const i64 reach = i64(axes[i].taps.value - 1) * axes[i].dilation;
      inside &= row.corner[i] >= 0 && row.corner[i] + reach < axes[i].size;
    }
    return inside;
  }

  // The elements of a run along the last axis that are not padding.
  AG_DEVICE Range inside_part(const Row& row, const Column& start) const {
    AG_UNROLL
    for (int i = 0; i < kRank - 1; ++i) {
      if (Index(row.corner[i]) + Index(start.shift[i]) >= Index(axes[i].size)) return {0, 0};
    }
    const i64 pixel = i64(row.corner[kRank - 1]) + start.shift[kRank - 1];
    const auto elements_before = [&](i64 edge) AG_INLINE {
      const i64 pixels = least<i64>(greatest<i64>(edge - pixel, 0), start.count + 1);
      return int(least<i64>(greatest<i64>(pixels * i64(channels.value) - start.channel, 0), start.count));
    };
    const int first = elements_before(0);
    return {first, elements_before(last_axis().size) - first};
  }

  AG_DEVICE const Axis& last_axis() const { return axes[kRank - 1]; }

  // How many of `count` rows from `index` on are pixels of the same line.
  AG_DEVICE int in_one_line(const Tile& tile, int index, int count) const {
    Index pixel = tile.rows.first + index;
    return least<Index>(count, last_axis().outputs.value - last_axis().outputs.take_digit(pixel));
  }

  struct Window {
    const WindowOperand* operand;
    const Tile* tile;
    i64 first;
    int lines, length;

    // Every line is cut into the same runs, each of which is evenly spaced in the input. A CPU finds them
    // once.
    template <int kLongest>
    struct Runs {
      int count;
      Column starts[kLongest];  // each `count` is the run's length
    };

    template <int kLongest>
    AG_DEVICE void find(Runs<kLongest>& runs) const {
      const i64 taps = operand->last_axis().taps.value;
      runs.count = 0;
      for (int offset = 0; offset < length; offset += runs.starts[runs.count++].count) {
        Column& start = runs.starts[runs.count] = operand->column(*tile, first + offset);
        const i64 later_taps = operand->joins_taps ? taps - 1 - start.shift[kRank - 1] : 0;
        start.count = least<i64>(start.count + later_taps * operand->channels.value, length - offset);
      }
    }

    // As a plain window's `each_run`. What lies in the padding comes as a run of no lines.
    template <int kLongest, class Visit>
    AG_DEVICE void each_run(int line, const Runs<kLongest>& runs, Visit visit) const {
      using Run = anygemm::Window<T, kAccess>;
      const Row row = operand->row(*tile, line);
      const i64 step = kAccess ? 1 : operand->step;
      int offset = 0;
      if (operand->is_inside(row)) {
        for (int i = 0; i < runs.count; offset += runs.starts[i++].count)
          visit(offset,
                Run{const_cast<T*>(row.origin) + runs.starts[i].offset, 0, step, 1, runs.starts[i].count});
        return;
      }
      for (int i = 0; i < runs.count; offset += runs.starts[i++].count) {
        const Column& start = runs.starts[i];
        const Range inside = operand->inside_part(row, start);
        const int cuts[] = {0, int(inside.first), int(inside.first) + inside.count, start.count};
        AG_NO_UNROLL
        for (int part = 0; part < 3; ++part) {
          T* const data = const_cast<T*>(row.origin) + (start.offset + cuts[part] * step);
          visit(offset + cuts[part], Run{data, 0, step, part == 1, cuts[part + 1] - cuts[part]});
        }
      }
    }

    // For each of kCount lines, what its runs are counted from, or null if it meets the padding.
    template <int kCount>
    AG_DEVICE void find_origins(int line, const T* (&origins)[kCount]) const {
      const Axis& last = operand->last_axis();
      const i64 last_corner = i64(last.outputs.value - 1) * last.stride - last.padding;
      Row row;
      AG_NO_UNROLL
      for (int i = 0; i < kCount; ++i) {
        if (i > 0 && row.corner[kRank - 1] < last_corner && line + i < lines) {  // the next pixel of a line
          row.corner[kRank - 1] += last.stride, row.origin += last.stride * last.pitch;
        } else {
          row = operand->row(*tile, line + i);
        }
        origins[i] = operand->is_inside(row) ? row.origin : nullptr;
      }
    }

    // The input that the last run of some lines reads, which earlier lines are the least likely to have read.
    template <int kLongest>
    AG_DEVICE anygemm::Window<T, kAccess> newest(int line, int count, const Runs<kLongest>& runs) const {
      const Axis& last = operand->last_axis();
      const Column& start = runs.starts[greatest(0, runs.count - 1)];
      T* const data = const_cast<T*>(operand->row(*tile, line).origin) + start.offset;
      return {data, last.stride * last.pitch, operand->step, runs.count ? count : 0, start.count};
    }

    // Unlike a plain window's, this has only the elements of one access.
    AG_DEVICE anygemm::Window<T, kAccess> from(int line, int offset) const {
      const Located<T> found =
          operand->locate(operand->row(*tile, line), operand->column(*tile, first + offset));
      return {const_cast<T*>(found.address), 0, operand->step, 1, found.count ? kAccess : 0};
    }

    template <int N>
    AG_DEVICE Vec<T, N> load(int line, int offset) const {
      constexpr int kRun = least(N, greatest(kAccess, 1));
      const Row row = operand->row(*tile, line);
      Vec<T, N> values;
      AG_UNROLL
      for (int i = 0; i < N; i += kRun) {
        const Located<T> found = operand->locate(row, operand->column(*tile, first + offset + i));
        splice(values, i, found.count ? anygemm::load<kRun, kRun>(found.address) : zeros<T, kRun>());
      }
      return values;
    }
    template <int N>
    AG_DEVICE Vec<T, N> load_inside(int line, int offset) const {
      return load<N>(line, offset);
    }
    template <int N>
    AG_DEVICE Vec<T, N> gather(int line, int offset) const {
      return load<N>(line, offset);
    }
  };

  AG_DEVICE Window window(const Tile& tile, Range lines, Range k) const {
    return {this, &tile, k.first, lines.count, k.count};
  }
};

}  // namespace anygemm
