// Loaders in which threads fill a stage from an operand. Both CUDA mainloops use them.
#pragma once

#include "async_loaders.hpp"
#include "realigning_loader.hpp"
#include "register_loaders.hpp"

namespace anygemm::contract {

// `open` gives a function that loads one slab of a tile, with zeros past the slab's length: load(slab,
// stage). A loader that uses threads then calls `arrive(barrier)`. TMA takes the barrier as a third argument
// instead.
template <class L, class Operand, class Tile>
concept Loader = requires(const Operand& operand, const Tile& tile, Range rows, u32 thread) {
  typename L::Stage;
  Constant<L::kArrivals + L::kUsesThreads>{};
  L::open(operand, tile, rows, thread);
};

}  // namespace anygemm::contract
