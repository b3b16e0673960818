// Addresses in a form that a GPU's compiler makes short code of.
#pragma once

#include "../universal/chunk_stage.hpp"

namespace anygemm::stencil {

// The same address, which a compiler then keeps, and does not work out from its terms again for each access.
template <class T>
AG_DEVICE T* settled(T* address) {
  if constexpr (requires { native_opaque(Vec<Unsigned<T*>, 1>(0)); }) {
    return pointer_to<T, Group>(universal::afresh(reinterpret_cast<u64>(address)));
  } else {
    return address;
  }
}

}  // namespace anygemm::stencil
