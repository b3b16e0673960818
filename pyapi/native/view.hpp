// Where an array's elements are, whichever library it came from; and its passage to and from DLPack.
#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "dlpack.hpp"

namespace anygemm {

namespace py = pybind11;

using Extents = std::vector<int64_t>;
using Memory = std::pair<int32_t, int32_t>;  // DLPack's device type and number

struct View {
  uint64_t address = 0;
  uint16_t dtype = 0;  // DLPack's type code in the high byte, and the width in bits in the low one
  Extents shape;
  Extents strides;  // in bytes; 0 on an axis of one element, so that equal layouts compare equal
  Memory memory{dlpack::kCpu, 0};
  bool writable = true;
  bool native = true;  // aligned and in this machine's byte order, so that a kernel can read it
  py::object owner;    // keeps the memory alive
  std::string digest;  // what else belongs in Arguments::key, such as all the layouts of a list of arrays

  int64_t item_size() const { return (dtype & 0xff) / 8; }

  void normalise() {
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      if (shape[axis] <= 1) strides[axis] = 0;
    }
  }

  // The product of all extents but the last.
  int64_t rows() const {
    int64_t rows = 1;
    for (size_t axis = 0; axis + 1 < shape.size(); ++axis) rows *= shape[axis];
    return rows;
  }

  // The distance from one row to the next, if it is always the same, and each row ends before the next
  // begins.
  std::optional<int64_t> pitch() const {
    std::optional<int64_t> pitch;
    int64_t rows_inside = 1;
    for (size_t axis = shape.size() - 1; axis-- > 0; rows_inside *= shape[axis]) {
      if (shape[axis] == 1) continue;
      if (!pitch) pitch = strides[axis];
      if (strides[axis] != *pitch * rows_inside) return std::nullopt;
    }
    const int64_t row_bytes = std::abs(strides.back()) * (shape.back() - 1) + item_size();
    return pitch >= row_bytes ? pitch : std::nullopt;
  }

  // The largest power of two, up to 16, that divides the address.
  int alignment() const { return 1 << __builtin_ctzll(address | 16); }

  // The first byte and the one past the last.
  std::pair<uint64_t, uint64_t> span() const {
    uint64_t low = address, high = address + item_size();
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      if (shape[axis] == 0) return {0, 0};
      (strides[axis] < 0 ? low : high) += strides[axis] * (shape[axis] - 1);
    }
    return {low, high};
  }

  bool may_overlap(const View& other) const {
    const auto [low, high] = span();
    const auto [other_low, other_high] = other.span();
    return low < other_high && other_low < high;
  }

  bool same_elements(const View& other) const {
    return address == other.address && item_size() == other.item_size() && shape == other.shape &&
           strides == other.strides;
  }
};

inline View view_of(const dlpack::Tensor& tensor, py::handle owner) {
  View view;
  view.address = reinterpret_cast<uint64_t>(tensor.data) + tensor.byte_offset;
  view.dtype = tensor.type_lanes == 1 ? tensor.type_code << 8 | tensor.type_bits : 0;
  view.shape.assign(tensor.shape, tensor.shape + tensor.rank);
  view.strides.resize(tensor.rank);
  int64_t dense = 1;
  for (int axis = tensor.rank - 1; axis >= 0; dense *= view.shape[axis--]) {
    view.strides[axis] = (tensor.strides ? tensor.strides[axis] : dense) * view.item_size();
  }
  const bool is_pinned = tensor.device_type == dlpack::kCudaHost || tensor.device_type == dlpack::kRocmHost;
  if (tensor.device_type != dlpack::kCpu && !is_pinned) {
    view.memory = {tensor.device_type == dlpack::kCudaManaged ? dlpack::kCuda : tensor.device_type,
                   tensor.device_id};
  }
  view.native = view.item_size() == 0 || view.address % view.item_size() == 0;
  view.owner = py::reinterpret_borrow<py::object>(owner);
  view.normalise();
  return view;
}

// The capsule is left unconsumed: it owns the tensor, and the view owns it.
inline View from_dlpack(const py::capsule& capsule) {
  if (PyCapsule_IsValid(capsule.ptr(), dlpack::Legacy::kName)) {
    return view_of(capsule.get_pointer<dlpack::Legacy>()->tensor, capsule);
  }
  if (!PyCapsule_IsValid(capsule.ptr(), dlpack::Versioned::kName) ||
      capsule.get_pointer<dlpack::Versioned>()->major != 1) {
    throw py::buffer_error("not an unused DLPack 1.x capsule");
  }
  const auto* managed = capsule.get_pointer<dlpack::Versioned>();
  View view = view_of(managed->tensor, capsule);
  view.writable = !(managed->flags & (dlpack::kReadOnly | dlpack::kCopied));
  return view;
}

template <class Managed>
py::capsule to_dlpack(const View& view, bool copied) {
  struct Export {
    Managed managed;
    View view;
  };
  auto* exported = new Export{{}, view};
  View& kept = exported->view;
  for (int64_t& stride : kept.strides) stride /= view.item_size();
  int64_t dense = 1;  // consumers judge contiguity by the strides of one-element axes too
  for (size_t axis = kept.shape.size(); axis-- > 0; dense *= kept.shape[axis]) {
    if (kept.shape[axis] <= 1) kept.strides[axis] = dense;
  }

  Managed& managed = exported->managed;
  managed.tensor = {reinterpret_cast<void*>(view.address),
                    view.memory.first,
                    view.memory.second,
                    static_cast<int32_t>(view.shape.size()),
                    static_cast<uint8_t>(view.dtype >> 8),
                    static_cast<uint8_t>(view.dtype),
                    1,
                    kept.shape.data(),
                    kept.strides.data(),
                    0};
  if constexpr (std::is_same_v<Managed, dlpack::Versioned>) {
    managed.major = managed.minor = 1;
    managed.flags = (view.writable ? 0 : dlpack::kReadOnly) | (copied ? dlpack::kCopied : 0);
  }
  managed.context = exported;
  managed.deleter = [](Managed* self) {
    if (!Py_IsInitialized()) return;
    py::gil_scoped_acquire lock;
    delete static_cast<Export*>(self->context);
  };
  return py::reinterpret_steal<py::capsule>(PyCapsule_New(&managed, Managed::kName, [](PyObject* capsule) {
    if (!PyCapsule_IsValid(capsule, Managed::kName)) return;  // a consumer renamed it, and owns the tensor
    auto* self = static_cast<Managed*>(PyCapsule_GetPointer(capsule, Managed::kName));
    self->deleter(self);
  }));
}

}  // namespace anygemm
