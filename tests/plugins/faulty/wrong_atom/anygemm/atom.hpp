#pragma once

#include <anygemm/universal/cpu_shape.hpp>

// Adds 1 to the third row of every tile, from its sixth column on.
template <class Config>
struct FaultyAtom : anygemm::universal::VectorAtom<Config> {
  using anygemm::universal::VectorAtom<Config>::VectorAtom;

  template <class Tile, class Sink>
  void drain(const Tile& tile, Sink& sink) {
    for (int col = 5; col < this->cols_; ++col) *this->at(2, col) += 1;
    anygemm::universal::VectorAtom<Config>::drain(tile, sink);
  }
};
