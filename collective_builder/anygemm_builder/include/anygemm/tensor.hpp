// Tiles of work, and the strided arrays that they read and write.
#pragma once

#include "partial.hpp"

namespace anygemm {

struct Range {
  i64 first;
  int count;  // zero or less for a tile past the edge, which runs only to complete its cluster
};

// One piece of work: some rows and columns of one matrix of the batch, summed over a range of K.
template <int kBatchRank>
struct Tile {
  i64 batch[kBatchRank];
  i64 flat_batch;
  int slice;  // which part of a split K
  Range rows, cols;
  i64 k_begin, k_end;
  bool vacant = false;  // its rows belong to no group
  int turn = 0;         // which part of a work-group takes it, if its parts take tiles in turn

  AG_DEVICE int depth_at(i64 k, int limit) const { return least<i64>(limit, k_end - k); }
};

// The address for a store of whole vectors, where another branch stores single elements there. A platform
// may hide it from its compiler, which would otherwise merge the branches and split the whole store.
template <int kAccess, class T, int N>
AG_DEVICE T* for_whole_store(T* address, const Vec<T, N>& values) {
  if constexpr (requires { native_store_address(address, values); } && kAccess > 1 && N > 1)
    return native_store_address(address, values);
  return address;
}

// A rectangle of elements: `lines` lines of `length` each. Outside it everything reads as zero.
//
// kAccess is 0 if the elements of a line lie `step` apart. Otherwise they are adjacent, and every line is
// aligned to kAccess of them.
template <class T, int kAccess>
struct Window {
  T* data;
  i64 pitch, step;
  int lines, length;

  AG_DEVICE T* address(int line, int offset) const {
    return data + line * pitch + (kAccess ? offset : offset * step);
  }

  // How many elements exist from here to the end of the line; possibly a negative number.
  AG_DEVICE int remaining(int line, int offset) const { return line < lines ? length - offset : 0; }

  AG_DEVICE Window from(int line, int offset) const {
    return {address(line, offset), pitch, step, lines - line, length - offset};
  }

  // A window of one line. Windows whose lines have to be looked up offer this too.
  AG_DEVICE Window line(int index) const { return {address(index, 0), 0, step, index < lines, length}; }

  // Calls visit(offset, run) with a window for each evenly spaced part of a line.
  template <class Visit>
  AG_DEVICE void each_run(int index, Visit visit) const {
    visit(0, line(index));
  }

  template <int N>
  AG_DEVICE Vec<T, N> load_inside(int line, int offset) const {
    if constexpr (kAccess) {
      return anygemm::load<N, kAccess>(address(line, offset));
    } else {
      return gather_first<N>(N, line, offset);
    }
  }

  template <int N>
  AG_DEVICE Vec<T, N> load(int line, int offset) const {
    const int count = remaining(line, offset);
    if (count >= N) return load_inside<N>(line, offset);
    if constexpr (kSimd<N> && kAccess)
      return load_first<N>(address(line, offset), count);
    else
      return gather<N>(line, offset);
  }

  // As `load`, but always an element at a time.
  template <int N>
  AG_DEVICE Vec<T, N> gather(int line, int offset) const {
    return gather_first<N>(remaining(line, offset), line, offset);
  }

  template <int N>
  AG_DEVICE void store(int line, int offset, const Vec<T, N>& values) const {
    const int count = remaining(line, offset);
    if constexpr (kAccess) {
      if (count >= N)
        return anygemm::store<kAccess>(for_whole_store<kAccess>(address(line, offset), values), values);
    }
    if constexpr (kSimd<N> && kAccess) {
      store_first(address(line, offset), count, values);
    } else {
      AG_UNROLL
      for (int i = 0; i < N; ++i) {
        if (i < count) anygemm::store(address(line, offset + i), Vec<T, 1>(values[i]));
      }
    }
  }

 private:
  template <int N>
  AG_DEVICE Vec<T, N> gather_first(int count, int line, int offset) const {
    Vec<T, N> values = zeros<T, N>();
    AG_UNROLL
    for (int i = 0; i < N; ++i) {
      if (i < count) values.set(i, anygemm::load<1>(address(line, offset + i))[0]);
    }
    return values;
  }
};

// A whole matrix, of which windows are cut. Strides are in elements, and may be zero or negative.
template <class T, int kAccess>
struct Matrix {
  T* data;
  i64 pitch, step, lines, length;

  AG_DEVICE Window<T, kAccess> window(Range across, Range along) const {
    return {data + across.first * pitch + along.first * (kAccess ? 1 : step), pitch, step, across.count,
            along.count};
  }
};

// A tensor is a kernel parameter that has a matrix for each tile. This one is a batch at even strides.
template <class T, int kAccess_, int kBatchRank>
struct Tensor {
  using Element = T;
  static constexpr int kAccess = kAccess_;

  Matrix<T, kAccess> first;
  i64 slice_stride, batch_strides[kBatchRank];

  AG_DEVICE Matrix<T, kAccess> matrix(const Tile<kBatchRank>& tile) const {
    i64 origin = tile.slice * slice_stride;
    AG_UNROLL
    for (int axis = 0; axis < kBatchRank; ++axis) origin += tile.batch[axis] * batch_strides[axis];
    return {first.data + origin, first.pitch, first.step, first.lines, first.length};
  }

  AG_DEVICE Window<T, kAccess> window(const Tile<kBatchRank>& tile) const {
    return matrix(tile).window(tile.rows, tile.cols);
  }
};

}  // namespace anygemm
