// An input with one value for each column, in a line that runs on past every tile. So reading it takes no
// test for edges.
#pragma once

#include "../tensor.hpp"

namespace anygemm {

template <class T>
struct PaddedLine {
  using Element = T;
  static constexpr int kAccess = 16 / sizeof(T);
  static constexpr bool kPadded = true;

  T* data;

  AG_DEVICE Window<T, kAccess> window(const Tile<1>& tile) const {
    return {data + tile.cols.first, 0, 1, 0, 0};
  }
};

}  // namespace anygemm
