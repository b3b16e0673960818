// Copies to work-group memory that do not pass through registers, for targets with the feature "cp_async".
#pragma once

#include "../kernel.hpp"

namespace anygemm::stencil {

#if defined(__CUDACC__)
// Starts a copy of 4, 8 or 16 aligned bytes. If they do not exist, it reads nothing and writes zeros.
template <int kBytes>
AG_DEVICE void copy_ahead(void* to, const void* from, bool exists) {
  const u32 address = __cvta_generic_to_shared(to), size = exists ? kBytes : 0;
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from), "r"(size)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(address), "l"(from), "n"(kBytes),
                 "r"(size)
                 : "memory");
  }
}

AG_DEVICE void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
#else
// Elsewhere the copy is made at once, so that a CPU can check a kernel that is written this way.
template <int kBytes>
AG_DEVICE void copy_ahead(void* to, const void* from, bool exists) {
  constexpr int kWords = kBytes / 4;
  const auto words = exists ? load<kWords, kWords>(static_cast<const u32*>(from)) : zeros<u32, kWords>();
  store<kWords>(static_cast<u32*>(to), words);
}

AG_DEVICE void await_copies() {}
#endif

}  // namespace anygemm::stencil
