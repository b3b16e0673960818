// The binary interface of DLPack 1.x, as far as it is used here.
#pragma once

#include <cstdint>

namespace anygemm::dlpack {

constexpr int32_t kCpu = 1, kCuda = 2, kCudaHost = 3, kRocm = 10, kRocmHost = 11, kCudaManaged = 13;
constexpr uint8_t kUnsigned = 1, kFloat = 2, kBfloat = 4, kComplex = 5;
constexpr uint64_t kReadOnly = 1, kCopied = 2;

struct Tensor {
  void* data;
  int32_t device_type, device_id;
  int32_t rank;
  uint8_t type_code, type_bits;
  uint16_t type_lanes;
  int64_t* shape;
  int64_t* strides;  // in elements; null means row-major
  uint64_t byte_offset;
};

struct Legacy {
  static constexpr const char* kName = "dltensor";
  Tensor tensor;
  void* context;
  void (*deleter)(Legacy*);
};

struct Versioned {
  static constexpr const char* kName = "dltensor_versioned";
  uint32_t major, minor;
  void* context;
  void (*deleter)(Versioned*);
  uint64_t flags;
  Tensor tensor;
};

// What a type's `__dlpack_c_exchange_api__` capsule points to.
struct ExchangeApi {
  static constexpr const char* kName = "dlpack_exchange_api";
  uint32_t major, minor;
  void *older, *allocate, *from_object, *to_object;
  int (*borrow)(void* object, Tensor* tensor);  // may be null
  void* current_stream;
};

}  // namespace anygemm::dlpack
