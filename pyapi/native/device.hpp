// A back end's function table, and the things it hands out, with C++ lifetimes and exceptions.
#pragma once

#include <dlfcn.h>
#include <pthread.h>

#include <atomic>
#include <memory>
#include <stdexcept>
#include <string>

#include "anygemm_backend.h"

namespace anygemm {

struct BackendError : std::runtime_error {
  using runtime_error::runtime_error;
};
struct OutOfMemory : std::runtime_error {
  using runtime_error::runtime_error;
};

// Most device runtimes survive neither a fork nor their own static destructors.
inline std::atomic<int> process_generation{0};
inline std::atomic<bool> exiting{false};

inline const AnygemmBackend* load_table(const std::string& library) {
  void* opened = dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* entry = opened ? dlsym(opened, "anygemm_backend") : nullptr;
  if (!entry) throw BackendError(dlerror());
  const AnygemmBackend* table = reinterpret_cast<decltype(&anygemm_backend)>(entry)();
  if (table->version != ANYGEMM_BACKEND_VERSION) {
    throw BackendError(library + " has version " + std::to_string(table->version) +
                       " of the back-end interface; rebuild it for version " +
                       std::to_string(ANYGEMM_BACKEND_VERSION));
  }
  return table;
}

class Device {
 public:
  Device(const std::string& library, uintptr_t token, bool survives_fork)
      : table_(load_table(library)), survives_fork_(survives_fork) {
    check(table_->open(token, &handle_));
  }

  void require_usable() const {
    if (!usable()) {
      throw BackendError(
          "this device was opened before the process forked, and its runtime does not survive a fork; "
          "start worker processes with the 'spawn' or 'forkserver' method");
    }
  }

  template <class Function, class... Args>
  void call(Function AnygemmBackend::* entry, Args... args) const {
    require_usable();
    check((table_->*entry)(handle_, args...));
  }

  // For destructors, which can report nothing.
  template <class Function, class... Args>
  void dispose(Function AnygemmBackend::* entry, Args... args) const noexcept {
    if (usable() && !exiting) (table_->*entry)(handle_, args...);
  }

  // Waits for a stream as the process ends, when nobody is left to hear of a failure.
  void settle(void* stream) const noexcept {
    if (usable()) table_->wait(handle_, stream);
  }

  // A back end that has no events finishes each launch before it returns.
  bool queues_work() const { return table_->poll; }
  bool has_clock() const { return table_->elapsed; }
  bool usable() const { return survives_fork_ || generation_ == process_generation; }

 private:
  void check(AnygemmStatus status) const {
    if (status == ANYGEMM_OUT_OF_MEMORY) throw OutOfMemory("the device is out of memory; free some arrays");
    if (status != ANYGEMM_OK) throw BackendError(table_->error());
  }

  const AnygemmBackend* table_;
  bool survives_fork_;
  void* handle_ = nullptr;
  int generation_ = process_generation;
};

using DevicePtr = std::shared_ptr<Device>;

inline void* as_stream(uintptr_t handle) { return reinterpret_cast<void*>(handle); }

struct Resource {
  explicit Resource(DevicePtr owner) : device(std::move(owner)) {}
  Resource(const Resource&) = delete;
  const DevicePtr device;
};

struct Kernel : Resource {
  Kernel(DevicePtr owner, const std::string& image, uint32_t shared_bytes) : Resource(std::move(owner)) {
    device->call(&AnygemmBackend::load, image.data(), image.size(), shared_bytes, &handle);
  }
  ~Kernel() { device->dispose(&AnygemmBackend::unload, handle); }
  void* handle = nullptr;
};

// Device memory, usable in the order of `stream` and released in the order of `release_stream`.
struct Buffer : Resource {
  Buffer(DevicePtr owner, size_t size, uintptr_t stream, uintptr_t release_stream)
      : Resource(std::move(owner)), release_stream_(release_stream) {
    if (size) device->call(&AnygemmBackend::allocate, as_stream(stream), size, &address);
  }
  ~Buffer() {
    if (address) device->dispose(&AnygemmBackend::release, as_stream(release_stream_), address);
  }
  uint64_t address = 0;

 private:
  uintptr_t release_stream_;
};

struct Event : Resource {
  Event(DevicePtr owner, uintptr_t stream, bool timed) : Resource(std::move(owner)) {
    device->call(&AnygemmBackend::mark, as_stream(stream), int{timed}, &handle_);
  }
  ~Event() {
    if (handle_) device->dispose(&AnygemmBackend::forget, handle_);
  }
  bool poll(bool block) const {
    int reached = 1;
    if (handle_ && device->usable()) device->call(&AnygemmBackend::poll, handle_, int{block}, &reached);
    return reached;
  }
  double seconds_since(const Event& start) const {
    double seconds;
    poll(true);
    device->call(&AnygemmBackend::elapsed, start.handle_, handle_, &seconds);
    return seconds;
  }

 private:
  void* handle_ = nullptr;
};

}  // namespace anygemm
