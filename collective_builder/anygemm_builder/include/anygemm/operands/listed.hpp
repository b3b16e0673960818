// The tensor that a list of arrays becomes. It serves as an operand, an input or an output.
#pragma once

#include "../kernel.hpp"

namespace anygemm {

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
  i64 slice_stride;

  AG_DEVICE Matrix<T, kAccess> matrix(const Tile<1>& tile) const {
    const Entry& entry = entries[tile.batch[0]];
    T* const data = pointer_to<T, Group>(base + entry.address) + tile.slice * slice_stride;
    if (kTransposed) return {data, entry.col_stride, entry.row_stride, entry.cols, entry.rows};
    return {data, entry.row_stride, entry.col_stride, entry.rows, entry.cols};
  }

  AG_DEVICE Window<T, kAccess> window(const Tile<1>& tile) const {
    return matrix(tile).window(tile.rows, tile.cols);
  }
};

}  // namespace anygemm
