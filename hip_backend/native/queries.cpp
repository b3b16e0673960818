// What the Python half asks the HIP runtime. Each function gives null, or the text of an error.
#include <cstring>

#include "vendor.hpp"

namespace anygemm {
namespace {

// As `runtime/driver.py` declares it.
struct Description {
  char name[256], architecture[256];
  uint64_t memory_bytes;
  int units, shared_bytes, cache_bytes, clock_khz, memory_clock_khz, bus_bits;
};

void start(void* library, int* device_count) {
  driver::library = library;
  api().init(0);
  api().device_count(device_count);
}

void describe(int ordinal, Description* found) {
  driver::DeviceProperties properties;
  api().device_properties(&properties, ordinal);
  std::memcpy(found->name, properties.name, sizeof found->name);
  std::memcpy(found->architecture, properties.architecture, sizeof found->architecture);
  found->memory_bytes = properties.memory_bytes;
  api().device_attribute(&found->units, driver::kMultiprocessorCount, ordinal);
  api().device_attribute(&found->shared_bytes, driver::kMaxSharedMemoryPerBlock, ordinal);
  api().device_attribute(&found->cache_bytes, driver::kL2CacheSize, ordinal);
  api().device_attribute(&found->clock_khz, driver::kClockRate, ordinal);
  api().device_attribute(&found->memory_clock_khz, driver::kMemoryClockRate, ordinal);
  api().device_attribute(&found->bus_bits, driver::kMemoryBusWidth, ordinal);
}

void is_capturing(void* stream, int* status) { api().is_capturing(stream, status); }

void synchronize(int ordinal, int* done) {
  const Current current{Context(ordinal)};
  const int status = api().synchronize_device.status();
  *done = status != driver::kCaptureUnsupported;
}

template <auto kFunction, class... Args>
const char* answer(Args... args) {
  return Entry<kFunction>::call(args...) == ANYGEMM_OK ? nullptr : error_text();
}

}  // namespace

extern "C" {
ANYGEMM_EXPORT const char* anygemm_hip_start(void* library, int* count) {
  return answer<start>(library, count);
}
ANYGEMM_EXPORT const char* anygemm_hip_describe(int ordinal, void* found) {
  return answer<describe>(ordinal, static_cast<Description*>(found));
}
ANYGEMM_EXPORT const char* anygemm_hip_is_capturing(void* stream, int* status) {
  return answer<is_capturing>(stream, status);
}
ANYGEMM_EXPORT const char* anygemm_hip_synchronize(int ordinal, int* done) {
  return answer<synchronize>(ordinal, done);
}
}

}  // namespace anygemm
