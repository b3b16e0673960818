// A function of a GPU's driver, found at run time. So the back ends build with no toolkit.
#pragma once

#include <cstdint>
#include <new>
#include <stdexcept>
#include <string>

namespace anygemm::driver {

// CUDA and HIP agree on these.
constexpr int kSuccess = 0, kOutOfMemory = 2, kNotReady = 600;
constexpr int kReleaseThreshold = 4;  // an attribute of a pool
constexpr int kCaptureRelaxed = 2;    // a mode of stream capture
constexpr unsigned kEventDisableTiming = 2;

struct PoolProperties {
  int allocation_type = 1;  // pinned
  int handle_types = 0;
  int location_type = 1;  // a device
  int device = 0;
  uint64_t reserved[9] = {};
};

// Each vendor's driver.hpp defines these.
inline void* symbol(const char* name);
inline const char* text_of(int status);  // or null
inline void forget_failure();

template <class... Args>
class Function {
 public:
  explicit Function(const char* name)
      : name_(name), call_(reinterpret_cast<int (*)(Args...)>(symbol(name))) {}

  int status(Args... args) const {
    const int status = call_(args...);
    if (status != kSuccess) forget_failure();
    return status;
  }

  void operator()(Args... args) const { check(status(args...)); }

  void check(int status) const {
    if (status == kSuccess) return;
    if (status == kOutOfMemory) throw std::bad_alloc();
    const char* text = text_of(status);
    throw std::runtime_error(std::string(name_) + " failed: " + (text ? text : std::to_string(status)));
  }

 private:
  const char* name_;
  int (*call_)(Args...);
};

}  // namespace anygemm::driver
