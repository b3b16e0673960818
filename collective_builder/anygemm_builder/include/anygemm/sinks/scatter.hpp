// The result of a grouped product, which the usual sinks write through.
#pragma once

#include "../operands/lookup.hpp"

namespace anygemm {

enum class Writing {
  kFill,   // every row is written, skipped ones with zeros
  kStore,  // skipped rows are left alone, as in the rest
  kAtomicAdd,
  kOwnedAdd,  // nobody else touches the same elements
};

// One addition to a result, which rounds to the result's type.
template <class T, int N>
AG_DEVICE Vec<T, N> rounded_sum(const Vec<T, N>& x, const Vec<T, N>& y) {
  if constexpr (requires { native_add(x, y); }) {
    return native_add(x, y);
  } else if constexpr (kIsNarrowFloat<T> || kSame<T, b8>) {
    return convert<T>(convert<f32>(x) + convert<f32>(y));
  } else {
    return x + y;
  }
}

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
        if (written && offset + N <= length)
          return write<kAccess>(for_whole_store<kAccess>(data + offset, values), values);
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
    } else {
      store<kAligned>(address, rounded_sum(load<N, kAligned>(address), values));
    }
  }
};

}  // namespace anygemm
