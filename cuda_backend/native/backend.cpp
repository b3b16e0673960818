// The CUDA back end's function table. A token is a device's ordinal, and a stream a CUstream.
#include <atomic>
#include <cstring>
#include <exception>
#include <memory>
#include <optional>

#include "anygemm_backend.h"
#include "driver.hpp"

namespace anygemm {
namespace {

using driver::api;

// Freed memory up to this size stays in the pool, so that a call's workspace seldom comes from the driver.
constexpr uint64_t kRetainedBytes = uint64_t{1} << 30;

struct Device {
  void* context = nullptr;  // the primary one, which array libraries use too
  void* pool = nullptr;     // null where the driver has none
  int number = 0;           // its CUdevice
  bool overlaps_launches = false;
};

struct Kernel {
  void* module;
  void* function;
  uint32_t shared_bytes;
  std::atomic<bool> captured{false};  // a graph refers to it, and may outlive us
};

// As packed by tensor_map.py.
struct TensorMapRecipe {
  uint64_t extents[3], byte_strides[2];
  uint32_t box[3];
  int32_t data_type, swizzle, l2_promotion;
};

// Makes the device's context current, and leaves the thread as it found it.
class Current {
 public:
  explicit Current(void* handle) : device(*static_cast<Device*>(handle)) {
    api().current_context(&callers_);
    if (callers_ != device.context) api().push_context(device.context);
  }

  // For work on a stream. A default stream's handle means another stream in each context. So if the caller
  // has another context of this device current, such as a green one, the work is joined to that context's
  // stream.
  Current(void* handle, void* stream) : Current(handle) {
    if (!callers_ || callers_ == device.context) return;
    if (reinterpret_cast<uintptr_t>(stream) > driver::kLastDefaultStream) return;
    int callers_device;
    within(callers_, [&] { api().context_device(&callers_device); });
    if (callers_device != device.number) return;
    order(stream, callers_, device.context);
    joined_ = stream;
  }

  ~Current() noexcept(false) {
    if (callers_ == device.context) return;
    void* context;
    api().pop_context.status(&context);
    if (joined_ && !std::uncaught_exceptions()) order(*joined_, device.context, callers_);
  }

  const Device& device;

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

  void* callers_ = nullptr;
  std::optional<void*> joined_;
};

// For calls that touch no stream under capture, but that the driver would refuse during one.
class BesideCapture {
 public:
  BesideCapture() { api().exchange_capture_mode(&mode_); }
  ~BesideCapture() { api().exchange_capture_mode.status(&mode_); }

 private:
  int mode_ = driver::kCaptureRelaxed;
};

bool capturing(void* stream) {
  int status = 0;
  api().is_capturing(stream, &status);
  return status != 0;
}

void open(uintptr_t ordinal, void** handle) {
  auto device = std::make_unique<Device>();
  driver::PoolProperties properties;
  int major, has_pools;
  api().init(0);
  api().get_device(&properties.device, ordinal);
  api().device_attribute(&major, driver::kComputeCapabilityMajor, properties.device);
  api().device_attribute(&has_pools, driver::kMemoryPoolsSupported, properties.device);
  api().retain_context(&device->context, properties.device);
  device->number = properties.device;
  device->overlaps_launches = major >= 9;
  if (has_pools) {
    const Current current(device.get());
    const BesideCapture relaxed;
    uint64_t retained = kRetainedBytes;
    api().create_pool(&device->pool, &properties);
    api().set_pool_attribute(device->pool, driver::kReleaseThreshold, &retained);
  }
  *handle = device.release();
}

void load(void* device, const void* image, size_t, uint32_t shared_bytes, void** handle) {
  const Current current(device);
  const BesideCapture relaxed;
  auto kernel = std::make_unique<Kernel>();
  kernel->shared_bytes = shared_bytes;
  api().load_module(&kernel->module, image);
  api().get_function(&kernel->function, kernel->module, "anygemm_kernel");
  api().set_function_attribute(kernel->function, driver::kMaxDynamicSharedBytes, shared_bytes);
  *handle = kernel.release();
}

void unload_module(void* device, void* handle) {
  const std::unique_ptr<Kernel> kernel(static_cast<Kernel*>(handle));
  if (kernel->captured) return;
  const Current current(device);
  const BesideCapture relaxed;
  api().unload_module(kernel->module);  // the driver waits for launches that are still queued
}

void prepare(void* device, const void* packed, uint64_t address, void* slot) {
  const Current current(device);
  TensorMapRecipe recipe;
  std::memcpy(&recipe, packed, sizeof recipe);
  const uint32_t element_strides[] = {1, 1, 1};
  constexpr int kNoInterleave = 0, kFillWithZeros = 0;
  api().encode_tensor_map(slot, recipe.data_type, 3, address, recipe.extents, recipe.byte_strides, recipe.box,
                          element_strides, kNoInterleave, recipe.swizzle, recipe.l2_promotion,
                          kFillWithZeros);
}

void launch(void* device, void* stream, void* handle, const AnygemmGrid* grid, const void* params, size_t) {
  const Current current(device, stream);
  auto& kernel = *static_cast<Kernel*>(handle);
  if (!kernel.captured && capturing(stream)) kernel.captured = true;
  driver::LaunchAttribute attributes[2];
  unsigned count = 0;
  if (grid->cluster > 1) attributes[count++] = {driver::kClusterDimension, {grid->cluster, 1, 1}};
  // The kernel may start while the one before it drains; Group::await_inputs keeps their memory apart.
  if (current.device.overlaps_launches) attributes[count++] = {driver::kProgrammaticStreamSerialization, {1}};
  const driver::LaunchConfig config{{static_cast<unsigned>(grid->groups), 1, 1},
                                    {grid->items, 1, 1},
                                    kernel.shared_bytes,
                                    stream,
                                    attributes,
                                    count};
  api().launch(&config, kernel.function, &params, nullptr);
}

void allocate(void* device, void* stream, size_t size, uint64_t* address) {
  const Current current(device, stream);
  const BesideCapture relaxed;
  if (current.device.pool) return api().allocate_async(address, size, current.device.pool, stream);
  api().allocate(address, size);
}

void release(void* device, void* stream, uint64_t address) {
  const Current current(device, stream);
  const BesideCapture relaxed;
  if (current.device.pool) return api().free_async(address, stream);
  api().synchronize_stream(stream);
  api().free(address);
}

void copy(void* device, void* stream, uint64_t to, uint64_t from, size_t size) {
  const Current current(device, stream);
  if (capturing(stream)) {
    throw std::runtime_error(
        "a host array cannot be copied while a CUDA graph is captured; move it to the device first");
  }
  const BesideCapture relaxed;
  api().copy_async(to, from, size, stream);
  api().synchronize_stream(stream);
}

void wait(void* device, void* stream) {
  const Current current(device, stream);
  if (capturing(stream)) {
    throw std::runtime_error(
        "this call has to wait for a stream on which a CUDA graph is being captured; keep all its arrays on "
        "the device, and pass that stream as stream=");
  }
  const BesideCapture relaxed;
  api().synchronize_stream(stream);
}

void mark(void* device, void* stream, int timed, void** event) {
  const Current current(device);
  *event = nullptr;
  if (capturing(stream)) return;
  api().create_event(event, timed ? 0 : driver::kEventDisableTiming);
  api().record_event(*event, stream);
}

void poll(void* device, void* event, int block, int* reached) {
  const Current current(device);
  const BesideCapture relaxed;
  const auto& ask = block ? api().synchronize_event : api().query_event;
  const int status = ask.status(event);
  *reached = status != driver::kNotReady;
  if (*reached) ask.check(status);
}

void elapsed(void* device, void* start, void* end, double* seconds) {
  const Current current(device);
  float milliseconds;
  api().elapsed_time(&milliseconds, start, end);
  *seconds = milliseconds / 1e3;
}

void unload(void* device, void* kernel) { Entry<unload_module>::call(device, kernel); }

void forget(void*, void* event) { api().destroy_event.status(event); }

}  // namespace
}  // namespace anygemm

const AnygemmBackend* anygemm_backend() {
  using namespace anygemm;
  static const AnygemmBackend table{ANYGEMM_BACKEND_VERSION,
                                    error_text,
                                    Entry<anygemm::open>::call,
                                    Entry<load>::call,
                                    unload,
                                    Entry<prepare>::call,
                                    Entry<launch>::call,
                                    Entry<allocate>::call,
                                    Entry<release>::call,
                                    Entry<copy>::call,
                                    Entry<anygemm::wait>::call,
                                    Entry<mark>::call,
                                    Entry<poll>::call,
                                    forget,
                                    Entry<elapsed>::call};
  return &table;
}
