// What a grouped product reads: listed matrices, indices, and a gathered operand.
#pragma once

#include "../kernel.hpp"

namespace anygemm {

// A platform may have a way of telling its compiler which kind of memory a number points into.
template <class T, class Platform>
AG_DEVICE T* pointer_to(u64 address) {
  if constexpr (requires { Platform::global_pointer(address); }) {
    return static_cast<T*>(Platform::global_pointer(address));
  } else {
    return reinterpret_cast<T*>(address);
  }
}

// A matrix of its own for each group, from a table in memory. Its addresses count from `base`.
template <class T, int kAccess_, bool kTransposed>
struct ListedTensor {
  using Element = T;
  static constexpr int kAccess = kAccess_;

  struct Entry {
    u64 address;
    i64 row_stride, col_stride, rows, cols;
  };

  const Entry* entries;
  u64 base;

  AG_DEVICE Matrix<T, kAccess> matrix(const Tile<1>& tile) const {
    const Entry& entry = entries[tile.batch[0]];
    T* const data = pointer_to<T, Group>(base + entry.address);
    if (kTransposed) return {data, entry.col_stride, entry.row_stride, entry.cols, entry.rows};
    return {data, entry.row_stride, entry.col_stride, entry.rows, entry.cols};
  }

  AG_DEVICE Window<T, kAccess> window(const Tile<1>& tile) const {
    return matrix(tile).window(tile.rows, tile.cols);
  }
};

constexpr i64 kSkipped = -1;

// Indices are a matrix with a single 1 in each line, kept as the position of that 1. So its length is the
// extent of the axis that they index, and whatever they hold, nothing outside it is reached.
template <class Tensor>
struct Lookup {
  static constexpr bool kGiven = true;

  Tensor tensor;

  struct Map {
    Matrix<typename Tensor::Element, Tensor::kAccess> indices;

    AG_DEVICE i64 operator()(i64 position) const {
      const i64 index = indices.data[position * indices.pitch];
      return u64(index) < u64(indices.length) ? index : kSkipped;
    }
  };

  AG_DEVICE Map map(const Tile<1>& tile) const { return {tensor.matrix(tile)}; }
};

struct NoLookup {
  static constexpr bool kGiven = false;

  i64 unused;

  struct Map {
    AG_DEVICE i64 operator()(i64 position) const { return position; }
  };

  AG_DEVICE Map map(const Tile<1>&) const { return {}; }
};

// Rows of a tensor, picked by index. Skipped ones read as zero.
template <class Tensor, class Picks>
struct GatheredOperand {
  using Element = typename Tensor::Element;
  static constexpr int kAccess = Tensor::kAccess;
  static constexpr bool kAlongK = true, kRereads = false;

  Tensor tensor;
  Picks picks;

  struct Window {
    anygemm::Window<Element, kAccess> source;  // from its row 0
    typename Picks::Map picked;
    i64 first;
    int lines, length;

    AG_DEVICE auto line(int index) const {
      const i64 row = index < lines ? picked(first + index) : kSkipped;
      return decltype(source){source.data + row * source.pitch, 0, source.step, row != kSkipped, length};
    }

    template <class Visit>
    AG_DEVICE void each_run(int index, Visit visit) const {
      visit(0, line(index));
    }
    template <int N>
    AG_DEVICE Vec<Element, N> load(int index, int offset) const {
      return line(index).template load<N>(0, offset);
    }
    template <int N>
    AG_DEVICE Vec<Element, N> load_inside(int index, int offset) const {
      return load<N>(index, offset);
    }
    template <int N>
    AG_DEVICE Vec<Element, N> gather(int index, int offset) const {
      return line(index).template gather<N>(0, offset);
    }
  };

  AG_DEVICE Window window(const Tile<1>& tile, Range rows, Range k) const {
    return {tensor.matrix(tile).window({0, 0}, k), picks.map(tile), rows.first, rows.count, k.count};
  }

  using Row = const Element*;
  struct Column {
    i64 k;
    int count;
  };

  AG_DEVICE Row row(const Tile<1>& tile, int index) const {
    const auto line = window(tile, tile.rows, {0, 0}).line(index);
    return line.lines ? line.data : nullptr;
  }
  AG_DEVICE Column column(const Tile<1>& tile, i64 k) const {
    return {k, greatest(0, tile.depth_at(k, kAccess))};
  }
  AG_DEVICE Located<Element> locate(Row row, Column column) const {
    return {row + column.k, row ? column.count : 0};
  }
};

}  // namespace anygemm
