// The part of the CUDA driver's binary interface that is used here.
#pragma once

#include <dlfcn.h>

#include "function.hpp"

namespace anygemm::driver {

constexpr int kMaxDynamicSharedBytes = 8;                                   // CUfunction_attribute
constexpr int kComputeCapabilityMajor = 75, kMemoryPoolsSupported = 115;    // CUdevice_attribute
constexpr int kClusterDimension = 4, kProgrammaticStreamSerialization = 6;  // CUlaunchAttributeID
constexpr uintptr_t kLastDefaultStream = 2;  // after null and CU_STREAM_LEGACY comes CU_STREAM_PER_THREAD

struct LaunchAttribute {
  int id;
  alignas(8) unsigned value[16];
};

struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

inline void* symbol(const char* name) {
  static void* library = dlopen("libcuda.so.1", RTLD_NOW);
  void* found = library ? dlsym(library, name) : nullptr;
  if (!found)
    throw std::runtime_error(std::string("the NVIDIA driver lacks ") + name + "; install a newer one");
  return found;
}

inline const char* text_of(int status) {
  const char* text = nullptr;
  reinterpret_cast<int (*)(int, const char**)>(symbol("cuGetErrorString"))(status, &text);
  return text;
}

inline void forget_failure() {}  // the driver keeps no last error

struct Api {
  Function<unsigned> init{"cuInit"};
  Function<int*, int> get_device{"cuDeviceGet"};
  Function<int*, int, int> device_attribute{"cuDeviceGetAttribute"};
  Function<void**, int> retain_context{"cuDevicePrimaryCtxRetain"};
  Function<void**> current_context{"cuCtxGetCurrent"};
  Function<int*> context_device{"cuCtxGetDevice"};
  Function<void*> push_context{"cuCtxPushCurrent_v2"};
  Function<void**> pop_context{"cuCtxPopCurrent_v2"};
  Function<void**, const void*> load_module{"cuModuleLoadData"};
  Function<void*> unload_module{"cuModuleUnload"};
  Function<void**, void*, const char*> get_function{"cuModuleGetFunction"};
  Function<void*, int, int> set_function_attribute{"cuFuncSetAttribute"};
  Function<const LaunchConfig*, void*, const void**, void**> launch{"cuLaunchKernelEx"};
  Function<void*, int, unsigned, uint64_t, const uint64_t*, const uint64_t*, const uint32_t*, const uint32_t*,
           int, int, int, int>
      encode_tensor_map{"cuTensorMapEncodeTiled"};
  Function<void*, int, unsigned, uint64_t, const uint64_t*, const uint64_t*, const int*, const int*, uint32_t,
           uint32_t, const uint32_t*, int, int, int, int>
      encode_im2col_map{"cuTensorMapEncodeIm2col"};
  Function<void**, const PoolProperties*> create_pool{"cuMemPoolCreate"};
  Function<void*, int, void*> set_pool_attribute{"cuMemPoolSetAttribute"};
  Function<uint64_t*, size_t, void*, void*> allocate_async{"cuMemAllocFromPoolAsync"};
  Function<uint64_t, void*> free_async{"cuMemFreeAsync"};
  Function<uint64_t*, size_t> allocate{"cuMemAlloc_v2"};
  Function<uint64_t> free{"cuMemFree_v2"};
  Function<uint64_t, uint64_t, size_t, void*> copy_async{"cuMemcpyAsync"};
  Function<void*> synchronize_stream{"cuStreamSynchronize"};
  Function<void*, int*> is_capturing{"cuStreamIsCapturing"};
  Function<int*> exchange_capture_mode{"cuThreadExchangeStreamCaptureMode"};
  Function<void**, unsigned> create_event{"cuEventCreate"};
  Function<void*, void*> record_event{"cuEventRecord"};
  Function<void*, void*, unsigned> wait_event{"cuStreamWaitEvent"};
  Function<void*> query_event{"cuEventQuery"};
  Function<void*> synchronize_event{"cuEventSynchronize"};
  Function<float*, void*, void*> elapsed_time{"cuEventElapsedTime"};
  Function<void*> destroy_event{"cuEventDestroy_v2"};
};

inline const Api& api() {
  static const Api functions;
  return functions;
}

}  // namespace anygemm::driver
