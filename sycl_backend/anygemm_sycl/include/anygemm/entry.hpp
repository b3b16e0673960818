// The kernel's entry point: the one place that uses extensions to SYCL 2020.
#pragma once

#include <sycl/ext/oneapi/free_function_kernel_properties.hpp>
#include <sycl/ext/oneapi/free_function_queries.hpp>

#define AG_KERNEL_PROPERTIES(items)                                                        \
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
