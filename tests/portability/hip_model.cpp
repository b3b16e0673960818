// A HIP runtime with two GPUs whose memory is the heap, and whose kernels do nothing. It is compiled against
// HIP's own headers, and prints each launch.
#include <hip/hip_runtime_api.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace {
thread_local int current = 0;
thread_local hipError_t last_error = hipSuccess;
const auto kCapturingStream = reinterpret_cast<hipStream_t>(0x10000);
}  // namespace

hipError_t hipInit(unsigned) { return hipSuccess; }
const char* hipGetErrorString(hipError_t) { return "an error of the model"; }
hipError_t hipGetLastError() {
  const hipError_t error = last_error;
  last_error = hipSuccess;
  return error;
}

hipError_t hipGetDeviceCount(int* count) { return *count = 2, hipSuccess; }
hipError_t hipDeviceGet(hipDevice_t* device, int ordinal) { return *device = ordinal, hipSuccess; }
hipError_t hipGetDevice(int* device) { return *device = current, hipSuccess; }
hipError_t hipSetDevice(int device) { return current = device, hipSuccess; }
hipError_t hipDeviceSynchronize() { return hipSuccess; }

hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int device) {
  *properties = {};
  std::strcpy(properties->name, device ? "A newer model" : "A model of an MI210");
  std::strcpy(properties->gcnArchName, device ? "gfx9999" : "gfx90a:sramecc+:xnack-");
  properties->totalGlobalMem = 1ull << 36;
  return hipSuccess;
}

hipError_t hipDeviceGetAttribute(int* value, hipDeviceAttribute_t attribute, int) {
  switch (attribute) {
    case hipDeviceAttributeMultiprocessorCount:
      return *value = 104, hipSuccess;
    case hipDeviceAttributeMaxSharedMemoryPerBlock:
      return *value = 65536, hipSuccess;
    case hipDeviceAttributeL2CacheSize:
      return *value = 8 << 20, hipSuccess;
    case hipDeviceAttributeClockRate:
      return *value = 1700000, hipSuccess;
    case hipDeviceAttributeMemoryClockRate:
      return *value = 1600000, hipSuccess;
    case hipDeviceAttributeMemoryBusWidth:
      return *value = 4096, hipSuccess;
    case hipDeviceAttributeMemoryPoolsSupported:
      return *value = 1, hipSuccess;
    default:
      return hipErrorInvalidValue;
  }
}

hipError_t hipModuleLoadData(hipModule_t*, const void* image) {
  return std::memcmp(image, "\177ELF", 4) ? hipErrorInvalidImage : hipSuccess;
}
hipError_t hipModuleUnload(hipModule_t) { return hipSuccess; }
hipError_t hipModuleGetFunction(hipFunction_t*, hipModule_t, const char*) { return hipSuccess; }
hipError_t hipModuleLaunchKernel(hipFunction_t, unsigned groups, unsigned, unsigned, unsigned items, unsigned,
                                 unsigned, unsigned shared_bytes, hipStream_t stream, void** params, void**) {
  std::printf("launch %d %u %u %u %zu\n", current, groups, items, shared_bytes,
              reinterpret_cast<size_t>(stream));
  std::fflush(stdout);
  return params[0] ? hipSuccess : hipErrorInvalidValue;
}

hipError_t hipMemPoolCreate(hipMemPool_t* pool, const hipMemPoolProps* properties) {
  *pool = reinterpret_cast<hipMemPool_t>(1);
  const bool is_right = properties->allocType == hipMemAllocationTypePinned &&
                        properties->location.type == hipMemLocationTypeDevice &&
                        properties->location.id == current;
  return is_right ? hipSuccess : hipErrorInvalidValue;
}
hipError_t hipMemPoolSetAttribute(hipMemPool_t, hipMemPoolAttr, void*) { return hipSuccess; }
hipError_t hipMalloc(void** address, size_t size) {
  if (size > 1 << 26) return last_error = hipErrorOutOfMemory;
  *address = std::memset(std::aligned_alloc(256, (size + 256) / 256 * 256), 0, size);
  return hipSuccess;
}
hipError_t hipMallocFromPoolAsync(void** address, size_t size, hipMemPool_t, hipStream_t) {
  return hipMalloc(address, size);
}
hipError_t hipFree(void* address) { return std::free(address), hipSuccess; }
hipError_t hipFreeAsync(void* address, hipStream_t) { return hipFree(address); }
hipError_t hipMemcpyAsync(void* to, const void* from, size_t size, hipMemcpyKind kind, hipStream_t) {
  std::memcpy(to, from, size);
  return kind == hipMemcpyDefault ? hipSuccess : hipErrorInvalidValue;
}

hipError_t hipStreamSynchronize(hipStream_t) { return hipSuccess; }
hipError_t hipStreamIsCapturing(hipStream_t stream, hipStreamCaptureStatus* status) {
  *status = stream == kCapturingStream ? hipStreamCaptureStatusActive : hipStreamCaptureStatusNone;
  return hipSuccess;
}
hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode*) { return hipSuccess; }

hipError_t hipEventCreateWithFlags(hipEvent_t* event, unsigned) {
  return *event = reinterpret_cast<hipEvent_t>(1), hipSuccess;
}
hipError_t hipEventRecord(hipEvent_t, hipStream_t) { return hipSuccess; }
hipError_t hipEventQuery(hipEvent_t) { return hipSuccess; }
hipError_t hipEventSynchronize(hipEvent_t) { return hipSuccess; }
hipError_t hipEventElapsedTime(float* milliseconds, hipEvent_t, hipEvent_t) {
  return *milliseconds = 1, hipSuccess;
}
hipError_t hipEventDestroy(hipEvent_t) { return hipSuccess; }
