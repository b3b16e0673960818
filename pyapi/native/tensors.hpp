// Reads PyTorch's plain tensors without returning to Python. Whatever is in doubt is left to
// torch_tensors.py, which decides and explains.
#pragma once

#include <dlfcn.h>
#include <pybind11/pybind11.h>

#include <algorithm>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "openmp.hpp"
#include "view.hpp"

namespace anygemm {

class Tensors {
 public:
  // A variable, as a module's dictionary and a name, and the value that it has while nothing traces tensors.
  using Gauge = std::tuple<py::dict, py::str, py::object>;

  // _core.pyi explains the parameters. With a PyTorch that lacks a part, Python reads every tensor.
  void learn(const py::list& examples, const std::string& library, std::vector<Gauge> gauges,
             std::vector<py::object> alarms, py::object grad_enabled) {
    void* opened = dlopen(library.c_str(), RTLD_LAZY | RTLD_NOLOAD);
    if (opened) OpenMp::learn(opened);
    base_type_ = py::type::of(examples[0]);
    const py::object capsule = py::getattr(examples[0], "__dlpack_c_exchange_api__", py::none());
    if (!PyCapsule_IsValid(capsule.ptr(), dlpack::ExchangeApi::kName)) return;
    exchange_ = py::capsule(capsule).get_pointer<dlpack::ExchangeApi>();
    const bool complete = opened && exchange_->major == 1 && exchange_->borrow &&
                          find(opened, "aoti_torch_get_data_ptr", get_address_) &&
                          find(opened, "aoti_torch_get_dtype", get_dtype_) &&
                          find(opened, "aoti_torch_get_storage_offset", get_storage_offset_) &&
                          find(opened, "aoti_torch_get_storage_size", get_storage_size_);
    if (!complete) return;
    gauges_ = std::move(gauges);
    alarms_ = std::move(alarms);
    grad_enabled_ = std::move(grad_enabled);
    for (py::handle example : examples) {
      const auto implementation = example.attr("_cdata").cast<uintptr_t>();
      if (*static_cast<uintptr_t*>(handle_of(example)) == implementation)
        types_.push_back(py::type::of(example));
    }
  }

  bool owns(py::handle object) const {
    const auto is_its_type = [&](const py::object& type) { return py::type::handle_of(object).is(type); };
    return std::any_of(types_.begin(), types_.end(), is_its_type);
  }

  // Whether it is a tensor of any type.
  bool includes(py::handle object) const {
    return base_type_ && PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(base_type_.ptr()));
  }

  // Might a tracer, a tensor mode or forward-mode differentiation be at work?
  bool watched() const {
    for (const auto& [variables, name, usual] : gauges_) {
      if (PyDict_GetItem(variables.ptr(), name.ptr()) != usual.ptr()) return true;
    }
    return std::any_of(alarms_.begin(), alarms_.end(), gives_true);
  }

  // False unless the tensor's values are simply those in its memory. A `fresh` one has just been allocated.
  bool read(py::handle object, bool fresh, View& view) const {
    dlpack::Tensor tensor;
    if (exchange_->borrow(object.ptr(), &tensor) != 0) {
      PyErr_Clear();  // Python will find a better message
      return false;
    }
    view = view_of(tensor, object);
    if (!within_storage(object, view)) return false;
    if (fresh) return true;
    // PyTorch exports its integers of 1 to 7 bits as if they had 8.
    if (tensor.type_code <= dlpack::kUnsigned && tensor.type_bits == 8) {
      const int32_t dtype = ask(get_dtype_, object);
      if (dtype != kUInt8 && dtype != kInt8) return false;
    }
    if (requires_grad(object) && gives_true(grad_enabled_)) return false;
    return !answers_yes(object, is_neg_) &&
           !(tensor.type_code == dlpack::kComplex && answers_yes(object, is_conj_));
  }

  enum Kind { kNotPlain, kPlain, kRecorded };

  // Whether these are all None, or real floating-point tensors that nothing is tracing; and if so, whether
  // autograd should record what is done with them.
  Kind kind_of(const py::tuple& objects) const {
    bool tracked = false;
    for (py::handle object : objects) {
      if (object.is_none()) continue;
      View view;
      if (!owns(object) || !read(object, /*fresh=*/true, view) || !view.address) return kNotPlain;
      const int code = view.dtype >> 8, device = view.memory.first;
      if (code != dlpack::kFloat && code != dlpack::kBfloat) return kNotPlain;
      if (device != dlpack::kCpu && device != dlpack::kCuda && device != dlpack::kRocm) return kNotPlain;
      tracked = tracked || requires_grad(object);
    }
    if (watched()) return kNotPlain;
    return tracked && gives_true(grad_enabled_) ? kRecorded : kPlain;
  }

  // A number that changes when the storage of one of these tensors is resized.
  uint64_t stamp(const py::tuple& objects) const {
    constexpr uint64_t kOddFactor = 0x9e3779b97f4a7c15;
    uint64_t stamp = 0;
    for (py::handle object : objects) {
      if (!owns(object)) continue;
      stamp = (stamp + reinterpret_cast<uint64_t>(ask(get_address_, object))) * kOddFactor;
      stamp = (stamp + ask(get_storage_size_, object)) * kOddFactor;
    }
    return stamp;
  }

 private:
  // The getters of PyTorch's stable C interface take nanoseconds, and its Python methods a hundred times
  // that.
  template <class Value>
  using Getter = int32_t (*)(void* tensor, Value* value);

  static constexpr int32_t kUInt8 = 0, kInt8 = 1;  // c10::ScalarType

  // What a getter takes: the at::Tensor that follows a tensor's Python header, as `learn` has checked.
  static void* handle_of(py::handle object) { return object.ptr() + 1; }

  template <class Value>
  static bool find(void* library, const char* name, Getter<Value>& getter) {
    getter = reinterpret_cast<Getter<Value>>(dlsym(library, name));
    return getter;
  }

  // Zero if the getter fails.
  template <class Value>
  static Value ask(Getter<Value> getter, py::handle object) {
    Value value{};
    getter(handle_of(object), &value);
    return value;
  }

  bool within_storage(py::handle object, const View& view) const {
    const uint64_t end = view.span().second;
    if (!end) return true;
    const uint64_t start = view.address - ask(get_storage_offset_, object) * view.item_size();
    return start && end <= start + ask(get_storage_size_, object);
  }

  bool requires_grad(py::handle object) const {
    return checked(PyObject_GetAttr(object.ptr(), requires_grad_.ptr())).ptr() != Py_False;
  }

  static py::object checked(PyObject* result) {
    if (!result) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(result);
  }

  static bool gives_true(const py::object& function) {
    return PyObject_IsTrue(checked(PyObject_CallNoArgs(function.ptr())).ptr());
  }

  static bool answers_yes(py::handle object, const py::object& method) {
    return checked(PyObject_CallMethodNoArgs(object.ptr(), method.ptr())).ptr() != Py_False;
  }

  static py::object interned(const char* name) { return checked(PyUnicode_InternFromString(name)); }

  std::vector<py::object> types_;
  std::vector<Gauge> gauges_;
  std::vector<py::object> alarms_;
  py::object base_type_, grad_enabled_;
  const dlpack::ExchangeApi* exchange_ = nullptr;
  Getter<void*> get_address_ = nullptr;
  Getter<int32_t> get_dtype_ = nullptr;
  Getter<int64_t> get_storage_offset_ = nullptr, get_storage_size_ = nullptr;
  const py::object requires_grad_ = interned("requires_grad"), is_neg_ = interned("is_neg"),
                   is_conj_ = interned("is_conj");
};

}  // namespace anygemm
