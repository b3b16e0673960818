// The kernel's entry point: the one place that uses extensions to SYCL 2020, or knows which compiler this is.
#pragma once

// <sycl/sycl.hpp> would add two seconds to every compile.
#define AG_LEAN_SYCL
#include <anygemm/vec.hpp>
#include <sycl/ext/oneapi/free_function_kernel_properties.hpp>
#include <sycl/ext/oneapi/free_function_queries.hpp>
#include <sycl/group_barrier.hpp>
#include <sycl/nd_item.hpp>
#if AG_ATOMICS
#include <sycl/atomic_ref.hpp>
#endif

namespace anygemm {

AG_DEVICE f32 native_sqrt(f32 x) { return __builtin_sqrtf(x); }
AG_DEVICE f64 native_sqrt(f64 x) { return __builtin_sqrt(x); }

// A device without the fp16 aspect drops any kernel that mentions the type, so there software converts.
#if AG_NATIVE_F16
template <int N>
AG_DEVICE Vec<f32, N> native_widen(const Vec<f16, N>& x) {
  return c_cast<f32>(bit_cast<_Float16>(x));
}

template <int N>
AG_DEVICE Vec<f16, N> native_narrow(const Vec<f32, N>& x, f16) {
  return bit_cast<f16>(c_cast<_Float16>(x));
}
#endif

}  // namespace anygemm

#if AG_SUB_GROUP_SIZE
#define AG_SUB_GROUP \
  SYCL_EXT_ONEAPI_FUNCTION_PROPERTY((sycl::ext::oneapi::experimental::sub_group_size<AG_SUB_GROUP_SIZE>))
#else
#define AG_SUB_GROUP
#endif

#define AG_KERNEL_PROPERTIES(items)                                                        \
  AG_SUB_GROUP                                                                             \
  SYCL_EXT_ONEAPI_FUNCTION_PROPERTY((sycl::ext::oneapi::experimental::nd_range_kernel<1>)) \
  SYCL_EXT_ONEAPI_FUNCTION_PROPERTY((sycl::ext::oneapi::experimental::work_group_size<items>))

#if AG_SHARES_MEMORY
// An accessor is the only form of work-group memory that is right on every runtime tried.
#include <sycl/accessor.hpp>

#define AG_ENTRY_POINT(Kernel, Params, Config)                                                              \
  extern "C" SYCL_EXTERNAL AG_KERNEL_PROPERTIES(Config::kItems) void anygemm_kernel(                        \
      Params params, sycl::local_accessor<anygemm::Packet<anygemm::u32, 4>, 1> memory) {                    \
    Kernel::run(params, anygemm::Group(sycl::ext::oneapi::this_work_item::get_nd_item<1>(), Config::kItems, \
                                       &memory[0]));                                                        \
  }
#else
#define AG_ENTRY_POINT(Kernel, Params, Config)                                                              \
  extern "C" SYCL_EXTERNAL AG_KERNEL_PROPERTIES(Config::kItems) void anygemm_kernel(Params params) {        \
    Kernel::run(params, anygemm::Group(sycl::ext::oneapi::this_work_item::get_nd_item<1>(), Config::kItems, \
                                       nullptr));                                                           \
  }
#endif
