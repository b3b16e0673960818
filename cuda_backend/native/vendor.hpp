// What the shared native half leaves to CUDA: contexts, launch attributes and tensor maps.
#pragma once

#include <cstring>
#include <exception>
#include <memory>
#include <optional>

#include "anygemm_backend.h"
#include "driver.hpp"

namespace anygemm {

using driver::api;

struct Context {
  explicit Context(int device) : number(device) {
    int major;
    api().device_attribute(&major, driver::kComputeCapabilityMajor, device);
    api().retain_context(&handle, device);
    overlaps_launches = major >= 9;
  }

  void* handle = nullptr;  // the primary context, which array libraries use too
  int number;              // its CUdevice
  bool overlaps_launches;
};

// Makes the device's context current, and leaves the thread as it found it.
class Current {
 public:
  explicit Current(const Context& own) : own_(own) {
    api().current_context(&callers_);
    if (callers_ != own_.handle) api().push_context(own_.handle);
  }

  // For work on a stream. A default stream's handle means another stream in each context. So if the caller
  // has another context of this device current, such as a green one, the work is joined to that context's
  // stream.
  Current(const Context& own, void* stream) : Current(own) {
    if (!callers_ || callers_ == own_.handle) return;
    if (reinterpret_cast<uintptr_t>(stream) > driver::kLastDefaultStream) return;
    int callers_device;
    within(callers_, [&] { api().context_device(&callers_device); });
    if (callers_device != own_.number) return;
    order(stream, callers_, own_.handle);
    joined_ = stream;
  }

  ~Current() noexcept(false) {
    if (callers_ == own_.handle) return;
    void* context;
    api().pop_context.status(&context);
    if (joined_ && !std::uncaught_exceptions()) order(*joined_, own_.handle, callers_);
  }

 private:
  template <class Action>
  static void within(void* context, Action action) {
    api().push_context(context);
    const std::shared_ptr<void> pop(context, [](void* popped) { api().pop_context.status(&popped); });
    action();
  }

  // Makes a default stream of one context wait for that of another.
  static void order(void* stream, void* earlier, void* later) {
    void* event;
    within(earlier, [&] { api().create_event(&event, driver::kEventDisableTiming); });
    const std::shared_ptr<void> destroy(event, [](void* used) { api().destroy_event.status(used); });
    within(earlier, [&] { api().record_event(event, stream); });
    within(later, [&] { api().wait_event(stream, event, 0); });
  }

  const Context& own_;
  void* callers_ = nullptr;
  std::optional<void*> joined_;
};

inline void allow_shared_memory(void* function, uint32_t bytes) {
  api().set_function_attribute(function, driver::kMaxDynamicSharedBytes, bytes);
}

inline void launch_function(const Context& context, void* stream, void* function, const AnygemmGrid& grid,
                            uint32_t shared_bytes, const void* params) {
  driver::LaunchAttribute attributes[2];
  unsigned count = 0;
  if (grid.cluster > 1) attributes[count++] = {driver::kClusterDimension, {grid.cluster, 1, 1}};
  // The kernel may start while the one before it drains; Group::await_inputs keeps their memory apart.
  if (context.overlaps_launches) attributes[count++] = {driver::kProgrammaticStreamSerialization, {1}};
  const driver::LaunchConfig config{{static_cast<unsigned>(grid.groups), 1, 1},
                                    {grid.items, 1, 1},
                                    shared_bytes,
                                    stream,
                                    attributes,
                                    count};
  api().launch(&config, function, &params, nullptr);
}

// As packed by tensor_map.py.
struct TensorMapRecipe {
  uint64_t extents[5], byte_strides[4];
  uint32_t box[3], element_strides[5];
  int32_t lower_corner[3], upper_corner[3];
  int32_t space_axes;  // of a map for the im2col mode; 0 for a plain one, which has three axes in all
  int32_t data_type, swizzle, l2_promotion;
};

inline void encode_descriptor(const void* packed, uint64_t address, void* slot) {
  TensorMapRecipe recipe;
  std::memcpy(&recipe, packed, sizeof recipe);
  constexpr int kNoInterleave = 0, kFillWithZeros = 0;
  if (recipe.space_axes) {
    return api().encode_im2col_map(slot, recipe.data_type, recipe.space_axes + 2, address, recipe.extents,
                                   recipe.byte_strides, recipe.lower_corner, recipe.upper_corner,
                                   recipe.box[0], recipe.box[1], recipe.element_strides, kNoInterleave,
                                   recipe.swizzle, recipe.l2_promotion, kFillWithZeros);
  }
  api().encode_tensor_map(slot, recipe.data_type, 3, address, recipe.extents, recipe.byte_strides, recipe.box,
                          recipe.element_strides, kNoInterleave, recipe.swizzle, recipe.l2_promotion,
                          kFillWithZeros);
}

}  // namespace anygemm
