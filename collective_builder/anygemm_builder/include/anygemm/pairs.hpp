// The parts for two products of one A that meet in one epilogue. Each tile is multiplied twice in a row:
// first by the second matrix, whose sums wait in work-group memory, and then by the first.
#pragma once

#include "sinks/kept_tile.hpp"

namespace anygemm {

// A scheduler that hands out each of Inner's tiles twice.
template <class Inner>
class Twice {
 public:
  struct Tile : Inner::Tile {
    bool takes_second;
  };

  template <class Params, class Group>
  AG_DEVICE Twice(const Params& params, const Group& group) : inner_(params, group) {}

  AG_DEVICE bool done() const { return inner_.done(); }
  AG_DEVICE Tile tile() const { return {inner_.tile(), takes_second_}; }

  AG_DEVICE void advance() {
    if (!takes_second_) inner_.advance();
    takes_second_ = !takes_second_;
  }

 private:
  Inner inner_;
  bool takes_second_ = true;
};

// Two operands of one type.
template <class Operand>
struct Both : Operand {
  Operand second;

  template <class Tile>
    requires requires(Tile tile) { tile.takes_second; }
  AG_DEVICE const Operand& pick(const Tile& tile) const {
    return tile.takes_second ? second : static_cast<const Operand&>(*this);
  }

  template <class Tile>
  AG_DEVICE auto window(const Tile& tile, Range rows, Range k) const {
    return pick(tile).window(tile, rows, k);
  }
};

// A sink that keeps the sums of a tile's first turn, and gives both sums to Inner in its second.
template <class Config, class Params, class Epilogue, class Inner>
class PairedSink {
 public:
  using Acc = typename Config::Accumulator;
  struct Shared : Inner::Shared {
    KeptTile<Config, Acc> second;
  };

  AG_DEVICE PairedSink(const Params& params, const Group& group, Shared& shared)
      : params_(params), inner_(params, group, shared), second_(shared.second) {}

  template <class Span, int N>
  AG_DEVICE void take(const Span& span, const Vec<Acc, N>& acc) {
    if (span.tile.takes_second) return second_.put(span, acc);
    auto inputs = Epilogue::fetch(params_, span);
    inputs.second = second_.get(span);
    inner_.take(span, acc, inputs);
  }

  template <class Tile, class... Args>
  AG_DEVICE void end_tile(const Tile& tile, const Args&... args) const {
    if (!tile.takes_second) inner_.end_tile(tile, args...);
  }

 private:
  const Params& params_;
  Inner inner_;
  KeptTile<Config, Acc>& second_;
};

}  // namespace anygemm
