// The kernel's entry point.
#pragma once

// The portable headers do not mark their functions, and HIP would take those for the host's.
#pragma clang force_cuda_host_device begin

#include <anygemm/platform.hpp>

// Two waves for each SIMD hide each other's waits. On CDNA that also keeps a lane within 256 registers.
#define AG_ENTRY_POINT(Kernel, Params, Config)                                                   \
  extern "C" __attribute__((global, amdgpu_flat_work_group_size(Config::kItems, Config::kItems), \
                            amdgpu_waves_per_eu(2))) void                                        \
  anygemm_kernel(const Params params) {                                                          \
    Kernel::run(params, anygemm::Group{});                                                       \
  }
