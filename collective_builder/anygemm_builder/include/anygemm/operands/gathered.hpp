// An operand whose rows are gathered by index.
#pragma once

#include "lookup.hpp"

namespace anygemm {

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

    AG_DEVICE auto from(int index, int offset) const { return line(index).from(0, offset); }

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
