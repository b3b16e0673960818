// Indices, for a gathered operand and for a scattering sink.
#pragma once

#include "../kernel.hpp"

namespace anygemm {

constexpr i64 kSkipped = -1;

// A list of indices. The tensor has a line for each, and its `length` is the extent of the axis that they
// index. An index outside that axis counts as skipped, so whatever the indices hold, nothing outside an array
// is reached.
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

}  // namespace anygemm
