// The tensors of a grouped product: listed matrices, a gathered operand, and a scattered result.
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

enum class Writing {
  kFill,   // every row is written, skipped ones with zeros
  kStore,  // skipped rows are left alone, as in the rest
  kAtomicAdd,
  kOwnedAdd,  // nobody else touches the same elements
};

// A result whose rows, and perhaps columns, go where their indices say. A row is also skipped if it was in
// the operand, by `picks`.
template <class Tensor, class Picks, class Rows, class Cols, Writing kWriting>
struct ScatteredTensor {
  using Element = typename Tensor::Element;
  static constexpr int kAccess = Tensor::kAccess;
  static constexpr bool kScattersColumns = Cols::kGiven;

  Tensor tensor;
  Picks picks;
  Rows rows;
  Cols cols;

  struct Line {
    Element* data;
    i64 step;
    typename Cols::Map column;
    i64 first;
    int length;
    bool written, blank;

    template <int N>
    AG_DEVICE void store(int, int offset, const Vec<Element, N>& given) const {
      const Vec<Element, N> values = kWriting == Writing::kFill && blank ? zeros<Element, N>() : given;
      if constexpr (kAccess && !kScattersColumns && N > 1) {
        if (written && offset + N <= length) return write<kAccess>(data + offset, values);
      }
      AG_UNROLL
      for (int i = 0; i < N; ++i) {
        const bool exists = written & (offset + i < length);
        const i64 col = !kScattersColumns ? offset + i : exists ? column(first + offset + i) : kSkipped;
        Element* const address = data + col * (kAccess ? 1 : step);
        if (kScattersColumns ? col != kSkipped : exists) write<1>(address, Vec<Element, 1>(values[i]));
      }
    }
  };

  struct Window {
    static constexpr bool kLooksUp = Picks::kGiven || Rows::kGiven;
    static constexpr i64 kBlank = -2;

    Matrix<Element, kAccess> to;
    typename Picks::Map picked;
    typename Rows::Map row;
    typename Cols::Map column;
    Range rows, cols;
    bool vacant;

    AG_DEVICE Window from(int line, int offset) const {
      return {to,
              picked,
              row,
              column,
              {rows.first + line, rows.count - line},
              {cols.first + offset, cols.count - offset},
              vacant};
    }

    // The row of the result for a row of the tile; or kSkipped; or kBlank, for zeros in the same row.
    AG_DEVICE i64 destination(int index) const {
      if (index >= rows.count) return kSkipped;
      if (vacant || (Picks::kGiven && picked(rows.first + index) == kSkipped))
        return kWriting == Writing::kFill ? kBlank : kSkipped;
      return row(rows.first + index);
    }

    AG_DEVICE Line line(int index) const { return line(index, kLooksUp ? destination(index) : 0); }

    // For whoever has looked the row up already.
    AG_DEVICE Line line(int index, i64 destination) const {
      Element* const origin =
          to.window({Rows::kGiven ? 0 : rows.first}, {kScattersColumns ? 0 : cols.first}).data;
      const bool written = kLooksUp ? destination != kSkipped : index < rows.count;
      return {origin + (Rows::kGiven ? destination : index) * to.pitch,
              to.step,
              column,
              cols.first,
              cols.count,
              written,
              kLooksUp ? destination == kBlank : vacant};
    }
  };

  AG_DEVICE Window window(const Tile<1>& tile) const {
    return {tensor.matrix(tile), picks.map(tile), rows.map(tile), cols.map(tile),
            tile.rows,           tile.cols,       tile.vacant};
  }

 private:
  template <int kAligned, int N>
  AG_DEVICE static void write(Element* address, const Vec<Element, N>& values) {
    if constexpr (kWriting == Writing::kAtomicAdd) {
      atomic_add(address, values, Constant<least(N, kAligned)>{});
    } else if constexpr (kWriting != Writing::kOwnedAdd) {
      store<kAligned>(address, values);
    } else if constexpr (kIsNarrowFloat<Element> || kSame<Element, b8>) {
      store<kAligned>(address,
                      convert<Element>(convert<f32>(load<N, kAligned>(address)) + convert<f32>(values)));
    } else {
      store<kAligned>(address, load<N, kAligned>(address) + values);
    }
  }
};

}  // namespace anygemm
