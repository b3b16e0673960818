// The kernel's entry point. The parameters stay in constant memory, where TMA can read their tensor maps.
#pragma once

#define AG_ENTRY_POINT(Kernel, Params, Config)                                         \
  extern "C" __global__ void __launch_bounds__(Config::kItems, Config::kGroupsPerUnit) \
      anygemm_kernel(const __grid_constant__ Params params) {                          \
    Kernel::run(params, anygemm::Group{});                                             \
  }
