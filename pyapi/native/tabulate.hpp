// Reads a long list of arrays in one go, so that Python can treat the list as columns of numbers.
#pragma once

#include <pybind11/numpy.h>

#include <array>

#include "arguments.hpp"

namespace anygemm {

// The fields are listed in _core.pyi. An array of fewer than two axes gains them on the left, as in
// broadcasting.
inline py::tuple tabulate(py::handle name_of, const py::tuple& objects) {
  constexpr size_t kFields = 11;
  py::array_t<int64_t> table({kFields, objects.size()});
  auto cells = table.mutable_unchecked<2>();
  py::list owners(objects.size());
  Reading reading(name_of);
  for (size_t index = 0; index < objects.size(); ++index) {
    const Argument item(reading, index, objects[index], false);
    const View& view = item.view;
    const int64_t rank = item.kind == Argument::kArray ? view.shape.size() : -1;
    const auto from_end = [&](const Extents& values, int64_t back, int64_t absent) {
      return rank >= back ? values[rank - back] : absent;
    };
    const std::array<int64_t, kFields> fields{static_cast<int64_t>(view.address),
                                              from_end(view.strides, 2, 0),
                                              from_end(view.strides, 1, 0),
                                              from_end(view.shape, 2, 1),
                                              from_end(view.shape, 1, 1),
                                              rank,
                                              view.dtype,
                                              view.memory.first,
                                              view.memory.second,
                                              view.writable,
                                              view.native};
    for (size_t field = 0; field < kFields; ++field) cells(field, index) = fields[field];
    owners[index] = view.owner ? view.owner : item.object;
  }
  return py::make_tuple(table, owners);
}

}  // namespace anygemm
