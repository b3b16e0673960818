// The kernel's entry point: a plain function, which the native half calls once for each work-item.
#pragma once

#define AG_ENTRY_POINT(Kernel, Params, Config)                                      \
  extern "C" void anygemm_kernel(const void* params, const anygemm::Group& group) { \
    const Params copy = *static_cast<const Params*>(params);                        \
    Kernel::run(copy, group);                                                       \
  }
