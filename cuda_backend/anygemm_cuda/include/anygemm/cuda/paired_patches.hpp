// `PairedSink` for the CUDA mainloops, whose sinks take patches.
#pragma once

#include <anygemm/pairs.hpp>

#include "sinks.hpp"

namespace anygemm {

template <class Config, class Inner>
class PairedPatches : public Inner {
 public:
  using Acc = typename Config::Accumulator;
  struct Shared : Inner::Shared {
    KeptTile<Config, Acc> second;
  };

  template <class Params>
  AG_DEVICE PairedPatches(const Params& params, const Group& group, Shared& shared)
      : Inner(params, group, shared), second_(shared.second) {}

  template <class Patch, class Inputs>
  AG_DEVICE void take(const Patch& patch, const Acc* fragments, Inputs inputs) {
    AG_UNROLL
    for (int half = 0; half < 2; ++half) {
      if (patch.tile.takes_second) second_.put(patch.span(half), patch.values(fragments, half));
      if (!patch.tile.takes_second) inputs.halves[half].second = second_.get(patch.span(half));
    }
    if (!patch.tile.takes_second) Inner::take(patch, fragments, inputs);
  }

  template <class Patch>
  AG_DEVICE void send(const Patch& patch) const {
    if (!patch.tile.takes_second) Inner::send(patch);
  }

  template <class Tile, class... Args>
  AG_DEVICE void end_tile(const Tile& tile, const Args&... args) const {
    if (!tile.takes_second) Inner::end_tile(tile, args...);
  }

 private:
  KeptTile<Config, Acc>& second_;
};

}  // namespace anygemm
