// The plain operand, and what the others in operands/ share. A's rows are the tile's rows, and B's rows are
// its columns.
#pragma once

#include "tensor.hpp"

namespace anygemm {

// The window of a quantised tensor expands codes, and has no address for an element.
template <class AnyWindow>
constexpr bool kExpands = requires { requires AnyWindow::kExpands; };

template <class Tensor>
struct WindowOf {
  using Type = Window<typename Tensor::Element, Tensor::kAccess>;
};

template <class Tensor>
  requires kExpands<typename Tensor::Window>
struct WindowOf<Tensor> {
  using Type = typename Tensor::Window;
};

// An operand that is one tensor. The lines of its windows run along K if kAlongK, and across the rows
// otherwise, whichever is contiguous in memory.
template <class Tensor, bool kAlongK_>
struct StridedOperand {
  using Element = typename Tensor::Element;
  using Window = typename WindowOf<Tensor>::Type;
  static constexpr int kAccess = Tensor::kAccess;
  static constexpr bool kAlongK = kAlongK_;

  Tensor tensor;

  template <class Tile>
  AG_DEVICE Window window(const Tile& tile, Range rows, Range k) const {
    return kAlongK ? tensor.matrix(tile).window(rows, k) : tensor.matrix(tile).window(k, rows);
  }
};

// The operand that a tile reads. That is the one given, unless it holds the two of a pair.
template <class Operand, class Tile>
AG_DEVICE const auto& operand_for(const Operand& operand, const Tile& tile) {
  if constexpr (requires { operand.pick(tile); }) {
    return operand.pick(tile);
  } else {
    return operand;
  }
}

// An indirect operand is one whose rows have to be looked up. Its lines run along K. Besides `window` it has
// these members, so that a loader can look each row up once for a whole tile:
//   Row row(tile, index in the tile);  Column column(tile, k);  Located locate(row, column)
// From an aligned k, kAccess elements are adjacent, though only `count` may exist. kRereads says whether
// one tile reads the same memory several times. `Located` is what it finds at one (row, k).
template <class T>
struct Located {
  const T* address;
  int count;
};

template <class Operand>
constexpr bool kIsIndirect = requires { typename Operand::Row; };

}  // namespace anygemm
