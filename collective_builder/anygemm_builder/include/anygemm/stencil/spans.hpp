// Addresses and spans in a form that a GPU's compiler makes short code of.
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

// A span whose lanes are stored together. Without `settled`, NVRTC often stores them one at a time.
template <class Tile, int kLanes>
struct WholeSpan : Span<Tile, kLanes> {
  template <class Tensor, class T>
  AG_DEVICE void store(const Tensor& tensor, const Vec<T, kLanes>& values) const {
    auto line = tensor.window(this->tile).line(this->row).from(0, this->col);
    line.data = settled(line.data);
    line.store(0, 0, values);
  }
};

}  // namespace anygemm::stencil
