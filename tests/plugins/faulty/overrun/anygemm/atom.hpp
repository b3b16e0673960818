#pragma once

#include <anygemm/universal/cpu_shape.hpp>

// Stores whole pairs of columns, whether or not both exist.
template <class Config>
struct FaultyAtom : anygemm::universal::VectorAtom<Config> {
  using anygemm::universal::VectorAtom<Config>::VectorAtom;

  template <class Tile, class Sink>
  void drain(Tile tile, Sink& sink) {
    tile.cols.count += tile.cols.count % 2;
    anygemm::universal::VectorAtom<Config>::drain(tile, sink);
  }
};
