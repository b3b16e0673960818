// A convolution's windows over an image that has a border. Neighbours in a window need not be neighbours in
// memory, so each element is looked up alone.
#pragma once

#include "border.hpp"
#include "windows.hpp"

namespace anygemm {

// T is what an element is converted to, which also holds the fill value.
template <class Windows, class T>
struct BorderedWindows {
  using Element = T;
  using Tile = typename Windows::Tile;
  using Row = typename Windows::Row;
  static constexpr int kAccess = 0;
  static constexpr bool kAlongK = true;

  Windows windows;
  Border border;

  AG_DEVICE Vec<T, 1> element(const Row& row, const typename Windows::Column& column) const {
    i64 offset = column.offset;
    int index = 0;
    for (const auto& axis : windows.axes) {
      const i64 wanted = i64(row.corner[index]) + column.shift[index];
      const i64 source = border.source(wanted, axis.size);
      if (u64(source) >= u64(axis.size)) return border.fill_value<T>();
      offset += (source - wanted) * axis.pitch;
      ++index;
    }
    return converted(anygemm::load<1>(row.origin + offset));
  }

  struct Window {
    const BorderedWindows* operand;
    const Tile* tile;
    i64 first;
    int lines, length;

    // The code of a look-up is long, so all of a kernel's reads share one copy of it.
    AG_OUT_OF_LINE Bits<T> at(int line, int offset) const {
      if (line >= lines || offset >= length) return {};
      const Windows& windows = operand->windows;
      return operand->element(windows.row(*tile, line), windows.column(*tile, first + offset))[0];
    }

    template <class Visit>
    AG_DEVICE void each_run(int line, Visit visit) const {
      AG_NO_UNROLL
      for (int offset = 0; offset < length; ++offset) {
        T value = T(at(line, offset));
        visit(offset, anygemm::Window<T, 0>{&value, 0, 1, 1, 1});
      }
    }

    template <int N>
    AG_DEVICE Vec<T, N> load(int line, int offset) const {
      Vec<T, N> values = zeros<T, N>();
      each_lane(count_to<N>(), [&](int i) AG_INLINE { values.set(i, at(line, offset + i)); });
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

 private:
  template <class Stored>
  AG_DEVICE static Vec<T, 1> converted(const Vec<Stored, 1>& value) {
    if constexpr (kSame<Stored, T>) {
      return value;
    } else {
      return promote<T>(value);
    }
  }
};

}  // namespace anygemm
