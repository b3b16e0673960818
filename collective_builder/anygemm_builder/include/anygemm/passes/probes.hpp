// Kernels for the first stages of conformance, which test the platform header and nothing else.
#pragma once

#include "../kernel.hpp"

namespace anygemm::probes {

// Each work-item writes down who it is, and the last of the parameters.
struct Identify {
  using Shared = Nothing;

  template <class Params, class... Unused>
  AG_DEVICE static void run(const Params& params, const Group& group, Unused&...) {
    group.await_inputs();
    i64* const line = params.out.first.data + (i64(group.id()) * params.items + group.item()) * 4;
    line[0] = group.id(), line[1] = group.count(), line[2] = group.item(), line[3] = params.token;
  }
};

// Values go round the group through its memory, each step of the way behind a barrier.
template <class Config>
struct Exchange {
  struct Shared {
    u32 slots[Config::kItems];
  };

  template <class Params, class... Unused>
  AG_DEVICE static void run(const Params& params, const Group& group, Shared& shared, Unused&...) {
    group.await_inputs();
    const u32 position = group.id() * Config::kItems + group.item();
    u32 value = position;
    for (u32 round = 0; round < params.token; ++round) {
      shared.slots[group.item()] = value;
      group.barrier();
      value = 3 * value + shared.slots[(Config::kItems - 1 - group.item() + round) % Config::kItems];
      group.barrier();
    }
    params.out.first.data[position] = value;
  }
};

}  // namespace anygemm::probes
