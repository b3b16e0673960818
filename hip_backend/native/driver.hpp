// The part of the HIP runtime's binary interface that is used here, as of ROCm 6 and 7.
#pragma once

#include <dlfcn.h>

#include "function.hpp"

namespace anygemm::driver {

constexpr int kCaptureUnsupported = 900;  // hipError_t
constexpr int kClockRate = 5, kL2CacheSize = 19, kMemoryBusWidth = 59, kMemoryClockRate = 60,
              kMultiprocessorCount = 63, kMaxSharedMemoryPerBlock = 74,
              kMemoryPoolsSupported = 88;  // hipDeviceAttribute_t
constexpr int kInferDirection = 4;         // hipMemcpyKind

// Nothing else gives the name of the architecture.
struct DeviceProperties {
  char name[256];
  char before_memory[32];
  uint64_t memory_bytes;
  char before_architecture[864];
  char architecture[256];
  char rest[56];
};

// The Python half opens the library, as it must be the very one that PyTorch uses.
inline void* library = nullptr;

inline void* symbol(const char* name) {
  void* found = library ? dlsym(library, name) : nullptr;
  if (!found)
    throw std::runtime_error(std::string("the HIP runtime lacks ") + name + "; install ROCm 6 or later");
  return found;
}

inline const char* text_of(int status) {
  return reinterpret_cast<const char* (*)(int)>(symbol("hipGetErrorString"))(status);
}

// HIP keeps a thread's last error, and PyTorch would take ours for its own.
inline void forget_failure() { reinterpret_cast<int (*)()>(symbol("hipGetLastError"))(); }

struct Api {
  Function<unsigned> init{"hipInit"};
  Function<int*> device_count{"hipGetDeviceCount"};
  Function<int*, int> get_device{"hipDeviceGet"};
  Function<int*, int, int> device_attribute{"hipDeviceGetAttribute"};
  Function<DeviceProperties*, int> device_properties{"hipGetDevicePropertiesR0600"};
  Function<int*> current_device{"hipGetDevice"};
  Function<int> set_device{"hipSetDevice"};
  Function<> synchronize_device{"hipDeviceSynchronize"};
  Function<void**, const void*> load_module{"hipModuleLoadData"};
  Function<void*> unload_module{"hipModuleUnload"};
  Function<void**, void*, const char*> get_function{"hipModuleGetFunction"};
  Function<void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*, const void**,
           void**>
      launch{"hipModuleLaunchKernel"};
  Function<void**, const PoolProperties*> create_pool{"hipMemPoolCreate"};
  Function<void*, int, void*> set_pool_attribute{"hipMemPoolSetAttribute"};
  Function<uint64_t*, size_t, void*, void*> allocate_async{"hipMallocFromPoolAsync"};
  Function<uint64_t, void*> free_async{"hipFreeAsync"};
  Function<uint64_t*, size_t> allocate{"hipMalloc"};
  Function<uint64_t> free{"hipFree"};
  Function<uint64_t, uint64_t, size_t, int, void*> copy_in_direction{"hipMemcpyAsync"};
  Function<void*> synchronize_stream{"hipStreamSynchronize"};
  Function<void*, int*> is_capturing{"hipStreamIsCapturing"};
  Function<int*> exchange_capture_mode{"hipThreadExchangeStreamCaptureMode"};
  Function<void**, unsigned> create_event{"hipEventCreateWithFlags"};
  Function<void*, void*> record_event{"hipEventRecord"};
  Function<void*> query_event{"hipEventQuery"};
  Function<void*> synchronize_event{"hipEventSynchronize"};
  Function<float*, void*, void*> elapsed_time{"hipEventElapsedTime"};
  Function<void*> destroy_event{"hipEventDestroy"};

  void copy_async(uint64_t to, uint64_t from, size_t size, void* stream) const {
    copy_in_direction(to, from, size, kInferDirection, stream);
  }
};

inline const Api& api() {
  static const Api functions;
  return functions;
}

}  // namespace anygemm::driver
