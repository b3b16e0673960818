// The function table of the CUDA and HIP back ends. A token is a device's ordinal, and a stream the driver's
// handle. Each back end's vendor.hpp brings `api()`, the driver's functions under common names, and what
// differs.
#include <atomic>
#include <memory>

#include "anygemm_backend.h"
#include "vendor.hpp"

namespace anygemm {
namespace {

// Freed memory up to this size stays in the pool, so that a call's workspace seldom comes from the driver.
constexpr uint64_t kRetainedBytes = uint64_t{1} << 30;

struct Device : Context {
  using Context::Context;

  void* pool = nullptr;  // null where the driver has none
};

const Device& opened(void* handle) { return *static_cast<Device*>(handle); }

struct Kernel {
  void* module;
  void* function;
  uint32_t shared_bytes;
  std::atomic<bool> captured{false};  // a graph refers to it, and may outlive us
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
  driver::PoolProperties properties;
  int has_pools;
  api().init(0);
  api().get_device(&properties.device, ordinal);
  api().device_attribute(&has_pools, driver::kMemoryPoolsSupported, properties.device);
  auto device = std::make_unique<Device>(properties.device);
  if (has_pools) {
    const Current current(*device);
    const BesideCapture relaxed;
    uint64_t retained = kRetainedBytes;
    api().create_pool(&device->pool, &properties);
    api().set_pool_attribute(device->pool, driver::kReleaseThreshold, &retained);
  }
  *handle = device.release();
}

void load(void* device, const void* image, size_t, uint32_t shared_bytes, void** handle) {
  const Current current(opened(device));
  const BesideCapture relaxed;
  auto kernel = std::make_unique<Kernel>();
  kernel->shared_bytes = shared_bytes;
  api().load_module(&kernel->module, image);
  api().get_function(&kernel->function, kernel->module, "anygemm_kernel");
  allow_shared_memory(kernel->function, shared_bytes);
  *handle = kernel.release();
}

void unload_module(void* device, void* handle) {
  const std::unique_ptr<Kernel> kernel(static_cast<Kernel*>(handle));
  if (kernel->captured) return;
  const Current current(opened(device));
  const BesideCapture relaxed;
  api().unload_module(kernel->module);  // the driver waits for launches that are still queued
}

void prepare(void* device, const void* packed, uint64_t address, void* slot) {
  const Current current(opened(device));
  encode_descriptor(packed, address, slot);
}

void launch(void* device, void* stream, void* handle, const AnygemmGrid* grid, const void* params, size_t) {
  const Current current(opened(device), stream);
  auto& kernel = *static_cast<Kernel*>(handle);
  if (!kernel.captured && capturing(stream)) kernel.captured = true;
  launch_function(opened(device), stream, kernel.function, *grid, kernel.shared_bytes, params);
}

void allocate(void* device, void* stream, size_t size, uint64_t* address) {
  const Current current(opened(device), stream);
  const BesideCapture relaxed;
  if (opened(device).pool) return api().allocate_async(address, size, opened(device).pool, stream);
  api().allocate(address, size);
}

void release(void* device, void* stream, uint64_t address) {
  const Current current(opened(device), stream);
  const BesideCapture relaxed;
  if (opened(device).pool) return api().free_async(address, stream);
  api().synchronize_stream(stream);
  api().free(address);
}

void copy(void* device, void* stream, uint64_t to, uint64_t from, size_t size) {
  const Current current(opened(device), stream);
  if (capturing(stream)) {
    throw std::runtime_error(
        "a host array cannot be copied while a graph is captured; move it to the device first");
  }
  const BesideCapture relaxed;
  api().copy_async(to, from, size, stream);
  api().synchronize_stream(stream);
}

void wait(void* device, void* stream) {
  const Current current(opened(device), stream);
  if (capturing(stream)) {
    throw std::runtime_error(
        "this call has to wait for a stream on which a graph is being captured; keep all its arrays on "
        "the device, and pass that stream as stream=");
  }
  const BesideCapture relaxed;
  api().synchronize_stream(stream);
}

void mark(void* device, void* stream, int timed, void** event) {
  const Current current(opened(device));
  *event = nullptr;
  if (capturing(stream)) return;
  api().create_event(event, timed ? 0 : driver::kEventDisableTiming);
  api().record_event(*event, stream);
}

void poll(void* device, void* event, int block, int* reached) {
  const Current current(opened(device));
  const BesideCapture relaxed;
  const auto& ask = block ? api().synchronize_event : api().query_event;
  const int status = ask.status(event);
  *reached = status != driver::kNotReady;
  if (*reached) ask.check(status);
}

void elapsed(void* device, void* start, void* end, double* seconds) {
  const Current current(opened(device));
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
