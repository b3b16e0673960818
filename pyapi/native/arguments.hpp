// The arrays and scalars of one call, read without returning to Python in the common cases.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <algorithm>
#include <cstring>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "process.hpp"
#include "tensors.hpp"
#include "view.hpp"

namespace anygemm {

// What the Python half has taught this module about array types.
struct Importers {
  py::dict numpy_dtypes;  // numpy.dtype -> View::dtype
  Tensors tensors;
  py::object describe;  // (name_of, position, object) -> View or scalar, for everything else

  static Importers& get() {
    static auto* importers = new Importers;  // never destroyed: that would need a live interpreter
    return *importers;
  }

  bool from_numpy(py::handle object, View& view) const {
    using Api = py::detail::npy_api;
    if (Py_TYPE(object.ptr()) != Api::get().PyArray_Type_) return false;
    const auto array = py::reinterpret_borrow<py::array>(object);
    PyObject* code = PyDict_GetItem(numpy_dtypes.ptr(), array.dtype().ptr());
    if (!code || !(array.flags() & Api::NPY_ARRAY_ALIGNED_)) return false;
    view.address = reinterpret_cast<uint64_t>(array.data());
    view.dtype = PyLong_AsLong(code);
    view.shape.assign(array.shape(), array.shape() + array.ndim());
    view.strides.assign(array.strides(), array.strides() + array.ndim());
    view.writable = array.writeable();
    view.owner = array;
    view.normalise();
    // NumPy asks less of complex numbers than kernels do.
    uint64_t bits = view.address;
    for (int64_t stride : view.strides) bits |= stride;
    return bits % view.item_size() == 0;
  }
};

// What the arguments of one call share while they are read.
class Reading {
 public:
  explicit Reading(py::handle name_of) : name_of(name_of) {}

  // Whether PyTorch may be tracing. It is asked once, however many tensors there are.
  bool watched() {
    if (!watched_) watched_ = Importers::get().tensors.watched();
    return *watched_;
  }

  const py::handle name_of;

 private:
  std::optional<bool> watched_;
};

struct Argument {
  enum Kind : char { kAbsent, kBool, kInt, kFloat, kComplex, kArray };

  py::object object;  // as the caller gave it, but a scalar is always one of Python's own
  Kind kind;
  View view;

  Argument(Reading& reading, size_t position, py::handle given, bool fresh)
      : object(py::reinterpret_borrow<py::object>(given)), kind(kind_of(given)) {
    if (kind != kArray) return;
    const Importers& importers = Importers::get();
    if (importers.from_numpy(given, view)) return;
    const Tensors& tensors = importers.tensors;
    if (tensors.owns(given) && (fresh || !reading.watched()) && tensors.read(given, fresh, view)) return;
    const py::object described = call_python(importers.describe, reading.name_of, position, given);
    kind = kind_of(described);
    if (kind == kArray) {
      view = described.cast<const View&>();
    } else {
      object = described;
    }
  }

  static Kind kind_of(py::handle object) {
    PyObject* raw = object.ptr();
    if (raw == Py_None) return kAbsent;
    if (PyBool_Check(raw)) return kBool;
    if (PyLong_Check(raw)) return kInt;
    if (PyFloat_CheckExact(raw)) return kFloat;
    return PyComplex_CheckExact(raw) ? kComplex : kArray;
  }
};

// Gathers the bytes of a key. Adding to a string for each small value would take longer than a small product.
class KeyWriter {
 public:
  template <class Value>
  void put(Value value) {
    if (size_ + sizeof value > sizeof latest_) flush();
    std::memcpy(latest_ + size_, &value, sizeof value);
    size_ += sizeof value;
  }
  void put_text(const std::string& text) {
    if (!text.empty()) flush(), key_ += text;
  }
  std::string finish() { return flush(), std::move(key_); }

 private:
  void flush() { key_.append(latest_, std::exchange(size_, 0)); }

  std::string key_;
  char latest_[512];
  size_t size_ = 0;
};

// In order: the operands of the product, the inputs that are read element for element, and the outputs.
class Arguments {
 public:
  // `name_of(position)` gives what an error calls an argument.
  Arguments(py::object name_of, const py::tuple& objects, size_t operands, size_t outputs)
      : name_of_(std::move(name_of)), operands_(operands), first_output_(objects.size() - outputs) {
    items_.reserve(objects.size());
    Reading reading(name_of_);
    for (py::handle object : objects) items_.emplace_back(reading, items_.size(), object, false);
  }

  size_t size() const { return items_.size(); }
  const Argument& operator[](size_t position) const { return items_.at(position); }
  py::list objects() const {
    py::list all(size());
    for (size_t position = 0; position < size(); ++position) all[position] = items_[position].object;
    return all;
  }
  void replace(size_t position, py::handle object, bool fresh) {
    Reading reading(name_of_);
    items_.at(position) = Argument(reading, position, object, fresh);
  }

  bool has_host_tensor() const {
    return std::any_of(items_.begin(), items_.end(), [](const Argument& item) {
      return item.kind == Argument::kArray && item.view.memory.first == dlpack::kCpu &&
             Importers::get().tensors.includes(item.object);
    });
  }

  // Might writing an output change an input before it is read? Reading and then writing one element is safe.
  bool aliased() const {
    return any_output([&](const View& output, size_t, size_t other) {
      return other < first_output_ && output.may_overlap(items_[other].view) &&
             (other < operands_ || !output.same_elements(items_[other].view));
    });
  }

  // Do the address ranges of two outputs meet?
  bool interleaved() const {
    return any_output([&](const View& output, size_t position, size_t other) {
      return other > position && output.may_overlap(items_[other].view);
    });
  }

  // Might the second operand be the first one, transposed?
  bool twins() const {
    if (operands_ < 2 || items_[0].kind != Argument::kArray || items_[1].kind != Argument::kArray)
      return false;
    const View &first = items_[0].view, &second = items_[1].view;
    return first.address == second.address && first.memory == second.memory && first.span() == second.span();
  }

  // Everything that the choice of kernels can depend on. Calls with equal keys run the same program.
  std::string key() const {
    KeyWriter key;
    for (const Argument& item : items_) append(key, item, 0);
    key.put(aliased());
    key.put(interleaved());
    key.put(twins());
    return key.finish();
  }

  // For a product whose second operand is one matrix: M, and a key that is equal for calls that differ only
  // in M. All the leading axes of the first operand count as M. It gives an M of 0 for any other kind of
  // call.
  std::pair<int64_t, std::string> key_without_rows() const {
    const View& first = items_[0].view;
    if (first.shape.size() < 2 || items_[1].view.shape.size() != 2 || aliased() || interleaved() || twins())
      return {};
    const size_t leading = first.shape.size() - 1;
    KeyWriter key;
    for (size_t position = 0; position < size(); ++position) {
      const Argument& item = items_[position];
      const View& view = item.view;
      if (position == 1 || item.kind != Argument::kArray || view.rows() == 1) {
        append(key, item, 0);
        continue;
      }
      const bool same_rows =
          view.shape.size() == first.shape.size() &&
          std::equal(view.shape.begin(), view.shape.begin() + leading, first.shape.begin());
      const std::optional<int64_t> pitch = view.pitch();
      if (!same_rows || !pitch) return {};
      append(key, item, leading);
      key.put(*pitch);
    }
    return {first.rows(), key.finish()};
  }

 private:
  // Leaves out the extents and strides of the axes before `first_axis`.
  static void append(KeyWriter& key, const Argument& item, size_t first_axis) {
    key.put(item.kind);
    if (item.kind != Argument::kArray) return;
    const View& view = item.view;
    key.put(Py_TYPE(item.object.ptr()));
    key.put(view.dtype);
    key.put(view.memory.first);
    key.put(view.memory.second);
    key.put(static_cast<uint16_t>(view.shape.size() << 8 | (first_axis > 0) << 7 | view.alignment() << 2 |
                                  view.writable << 1 | view.native));
    for (size_t axis = first_axis; axis < view.shape.size(); ++axis) {
      key.put(view.shape[axis]);
      key.put(view.strides[axis]);
    }
    key.put_text(view.digest);
  }

  template <class Test>
  bool any_output(Test test) const {
    for (size_t position = first_output_; position < size(); ++position) {
      if (items_[position].kind != Argument::kArray) continue;
      const View& output = items_[position].view;
      for (size_t other = 0; other < size(); ++other) {
        if (items_[other].kind == Argument::kArray && test(output, position, other)) return true;
      }
    }
    return false;
  }

  py::object name_of_;
  std::vector<Argument> items_;
  size_t operands_, first_output_;
};

}  // namespace anygemm
