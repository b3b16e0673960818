// An ordered list of launches. A call patches its addresses and scalars into their parameters and queues them.
#pragma once

#include <complex>
#include <cstring>
#include <memory>
#include <string>
#include <vector>

#include "arguments.hpp"
#include "device.hpp"

namespace anygemm {

struct Slot {
  static constexpr int kWorkspace = -1;

  size_t offset;       // in the parameters
  int argument;        // a position in Arguments, or kWorkspace
  int64_t shift;       // added to an address
  uint16_t scalar;     // the type to write a scalar as, coded as View::dtype; 0 for an address
  std::string recipe;  // if not empty, the back end's `prepare` fills the slot from this and the address
};

struct Launch {
  std::shared_ptr<Kernel> kernel;
  AnygemmGrid grid;
  std::string params;
  std::vector<Slot> slots;
};

class Program {
 public:
  static constexpr size_t kMaxParamBytes = 4096;

  Program(DevicePtr device, std::vector<Launch> launches, size_t workspace_bytes)
      : device_(std::move(device)), launches_(std::move(launches)), workspace_bytes_(workspace_bytes) {
    for (const Launch& launch : launches_) {
      if (launch.params.size() > kMaxParamBytes) throw BackendError("a kernel has over 4096 bytes of parameters");
      slots_ += launch.slots.size();
    }
  }

  void run(const Arguments& arguments, uintptr_t stream, bool wait) const {
    // Everything that needs Python, or can be the caller's fault, comes before the first launch.
    std::vector<Value> values;
    values.reserve(slots_);
    for (const Launch& launch : launches_) {
      for (const Slot& slot : launch.slots) values.push_back(read(slot, arguments));
    }

    py::gil_scoped_release unlocked;
    const Buffer workspace(device_, workspace_bytes_, stream, stream);
    const Value* value = values.data();
    for (const Launch& launch : launches_) {
      alignas(128) char params[kMaxParamBytes];
      std::memcpy(params, launch.params.data(), launch.params.size());
      for (const Slot& slot : launch.slots) patch(slot, *value++, workspace.address, params + slot.offset);
      device_->call(&AnygemmBackend::launch, as_stream(stream), launch.kernel->handle, &launch.grid, params,
                    launch.params.size());
    }
    if (wait) device_->call(&AnygemmBackend::wait, as_stream(stream));
  }

 private:
  union Value {
    uint64_t integer;
    float f32[2];
    double f64[2];
  };

  static Value read(const Slot& slot, const Arguments& arguments) {
    Value value{};
    if (slot.argument == Slot::kWorkspace) return value;
    const Argument& argument = arguments[slot.argument];
    const int code = slot.scalar >> 8, bits = slot.scalar & 0xff;
    constexpr int kUnsigned = 1, kComplex = 5;
    if (!slot.scalar) {
      value.integer = argument.view.address;
    } else if (code <= kUnsigned) {
      value.integer = PyLong_AsUnsignedLongLongMask(argument.object.ptr());
    } else {
      const Py_complex number = PyComplex_AsCComplex(argument.object.ptr());
      if (bits == (code == kComplex ? 64 : 32)) {
        value.f32[0] = number.real, value.f32[1] = number.imag;
      } else {
        value.f64[0] = number.real, value.f64[1] = number.imag;
      }
    }
    if (PyErr_Occurred()) throw py::error_already_set();
    return value;
  }

  void patch(const Slot& slot, const Value& value, uint64_t workspace, char* field) const {
    if (slot.scalar) {
      std::memcpy(field, &value, (slot.scalar & 0xff) / 8);
      return;
    }
    const uint64_t address = (slot.argument == Slot::kWorkspace ? workspace : value.integer) + slot.shift;
    if (slot.recipe.empty()) {
      std::memcpy(field, &address, sizeof address);
    } else {
      device_->call(&AnygemmBackend::prepare, slot.recipe.data(), address, field);
    }
  }

  DevicePtr device_;
  std::vector<Launch> launches_;
  size_t workspace_bytes_, slots_ = 0;
};

}  // namespace anygemm
