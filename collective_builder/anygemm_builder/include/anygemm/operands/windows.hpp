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

  AG_DEVICE Row row(const Tile& tile, int index) const {
    Index pixel = tile.flat_batch * rows - tile.batch[0] * pixels + tile.rows.first + index;
    Row row;
    i64 offset = tile.batch[0] * group_stride;
    AG_UNROLL
    for (int i = kRank - 1; i >= 0; --i) {
      row.corner[i] = axes[i].outputs.take_digit(pixel) * Index(axes[i].stride) - Index(axes[i].padding);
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

    template <class Visit>
    AG_DEVICE void each_run(int line, Visit visit) const {
      const Row row = operand->row(*tile, line);
      const Axis& last = operand->last_axis();
      const i64 corner = row.corner[kRank - 1], taps = last.taps.value;
      const bool joined = operand->joins_taps && corner >= 0 && corner + taps <= last.size;
      for (int offset = 0, count; offset < length; offset += count) {
        const Column column = operand->column(*tile, first + offset);
        const Located<T> found = operand->locate(row, column);
        const i64 later_taps = joined ? taps - 1 - column.shift[kRank - 1] : 0;
        count = least<i64>(column.count + later_taps * operand->channels.value, length - offset);
        visit(offset, anygemm::Window<T, kAccess>{const_cast<T*>(found.address), 0, operand->step,
                                                  found.count > 0, count});
      }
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
