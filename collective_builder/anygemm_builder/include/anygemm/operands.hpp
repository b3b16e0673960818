// Operands say where element (row, k) lives. A's rows are the tile's rows, and B's rows are its columns.
#pragma once

#include "tensor.hpp"

namespace anygemm {

// The lines of its windows run along K if kAlongK, and across the rows otherwise: whichever is contiguous.
template <class Tensor, bool kAlongK_>
struct StridedOperand {
  using Element = typename Tensor::Element;
  using Window = anygemm::Window<Element, Tensor::kAccess>;
  static constexpr int kAccess = Tensor::kAccess;
  static constexpr bool kAlongK = kAlongK_;

  Tensor tensor;

  template <class Tile>
  AG_DEVICE Window window(const Tile& tile, Range rows, Range k) const {
    return kAlongK ? tensor.window(tile, rows, k) : tensor.window(tile, k, rows);
  }
};

}  // namespace anygemm
