#pragma once

#include <anygemm/universal/cpu_shape.hpp>

namespace anygemm {

// Adds 1 to the third row of every tile, from its sixth column on.
template <class Config>
struct WrongAtom : universal::VectorAtom<Config> {
  using Sound = universal::VectorAtom<Config>;
  using Sound::Sound;

  template <class Tile, class Sink>
  void drain(const Tile& tile, Sink& sink) {
    for (int col = 5; col < this->cols_; ++col) *this->at(2, col) += 1;
    Sound::drain(tile, sink);
  }
};

// Stores whole pairs of columns, whether or not both exist.
template <class Config>
struct OverrunningAtom : universal::VectorAtom<Config> {
  using universal::VectorAtom<Config>::VectorAtom;

  template <class Tile, class Sink>
  void drain(Tile tile, Sink& sink) {
    tile.cols.count += tile.cols.count % 2;
    universal::VectorAtom<Config>::drain(tile, sink);
  }
};

// Multiplies the first bf16 of each pair, and forgets the second.
struct HalfOfEachPair {
  static constexpr int kPacking = 2;

  template <int N>
  static Vec<f32, N> apply(u32 a, const Vec<u32, N>& b, const Vec<f32, N>& sums) {
    return multiply_add(bit_cast<f32>(Vec<u32, N>(a) << 16u), bit_cast<f32>(b << 16u), sums);
  }
};

struct AtomWithoutDrain {
  using Memory = Nothing;

  template <class Tile>
  AtomWithoutDrain(const Group&, Memory&, const Tile&) {}
  template <class StageA, class StageB>
  void accumulate(const StageA&, const StageB&, int) {}
};

}  // namespace anygemm
