// What the shared native half leaves to HIP: how a device is made current, and how a kernel is launched.
#pragma once

#include "anygemm_backend.h"
#include "driver.hpp"

namespace anygemm {

using driver::api;

struct Context {
  explicit Context(int device) : number(device) {}

  int number;
};

// Makes the device current, and leaves the thread as it found it.
class Current {
 public:
  explicit Current(const Context& context, void* /*stream*/ = nullptr) : own_(context.number) {
    api().current_device(&callers_);
    if (callers_ != own_) api().set_device(own_);
  }
  ~Current() {
    if (callers_ != own_) api().set_device.status(callers_);
  }

 private:
  int own_, callers_ = 0;
};

inline void allow_shared_memory(void* /*function*/, uint32_t /*bytes*/) {}  // all of it is allowed already

inline void launch_function(const Context&, void* stream, void* function, const AnygemmGrid& grid,
                            uint32_t shared_bytes, const void* params) {
  api().launch(function, grid.groups, 1, 1, grid.items, 1, 1, shared_bytes, stream, &params, nullptr);
}

inline void encode_descriptor(const void*, uint64_t, void*) {
  throw std::runtime_error("a kernel for an AMD GPU has no tensor maps");
}

}  // namespace anygemm
