// The kernel's entry point: a plain function, which the native half calls once for each work-item.
#pragma once

#include <anygemm/platform.hpp>

namespace anygemm {

// A lone work-item's stages are too large for some stacks, so the native half gives it memory for them.
template <class Kernel, class Config, class Params>
AG_DEVICE void enter(const Params params, const Group& group) {
  if constexpr (Config::kItems == 1) {
    Kernel::run(params, group, *static_cast<typename Kernel::Shared*>(group.memory()));
  } else {
    Kernel::run(params, group);
  }
}

}  // namespace anygemm

#define AG_ENTRY_POINT(Kernel, Params, Config)                                      \
  extern "C" const unsigned long anygemm_private_bytes = sizeof(Kernel::Shared);    \
  extern "C" void anygemm_kernel(const void* params, const anygemm::Group& group) { \
    anygemm::enter<Kernel, Config>(*static_cast<const Params*>(params), group);     \
  }
