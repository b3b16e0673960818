// A kernel is a scheduler, a mainloop over two operands, and a sink that holds the epilogue. The scheduler
// hands out tiles, the mainloop sums each tile over K, and the sink turns those sums into results.
//
// To read on: contracts.hpp says what each part must provide; scheduler.hpp, operands.hpp and sinks.hpp hold
// the plain parts; and universal/mainloop.hpp is the mainloop that runs on every device.
#pragma once

#include <anygemm/platform.hpp>

#include "contracts.hpp"
#include "convert.hpp"
#include "operands.hpp"
#include "scheduler.hpp"
#include "sinks.hpp"

// A CPU's platform defines this if it can prefetch. Level 0 is the cache that is nearest to the core.
#ifndef AG_PREFETCH
#define AG_PREFETCH(level, address) void(address)
#endif

namespace anygemm {

// The pointer with this address. A platform may also tell its compiler that it points into global memory.
template <class T, class Platform>
AG_DEVICE T* pointer_to(u64 address) {
  if constexpr (requires { Platform::global_pointer(address); }) {
    return static_cast<T*>(Platform::global_pointer(address));
  } else {
    return reinterpret_cast<T*>(address);
  }
}

// Whether the call has been given up, on a platform that can say so. A kernel then just returns. Only a lone
// work-item may: one of several would leave the others at a barrier.
template <class Config, class AnyGroup>
AG_DEVICE bool stopped(const AnyGroup& group) {
  if constexpr (Config::kItems == 1 && requires { group.stopped(); }) {
    return group.stopped();
  } else {
    return false;
  }
}

// Tells the sink that the whole work-group has finished a tile.
template <class Config, class Sink, class Tile>
AG_DEVICE void end_tile(Sink& sink, const Tile& tile, const Group& group) {
  sink.end_tile(tile, group.item(), Config::kItems, [&]() AG_INLINE {
    if constexpr (Config::kItems > 1) group.barrier();
  });
}

template <class Config, class Scheduler, class Mainloop, class Sink>
struct GemmKernel {
  struct Shared {
    typename Mainloop::Shared mainloop;
    [[no_unique_address]] typename Sink::Shared sink;
  };

  template <class Params>
  AG_DEVICE static void run(const Params& params, const Group& group) {
    if constexpr (Config::kSharedBytes == 0) {
      // Nothing is shared, or there is nobody to share it with; and private memory has no size limit.
      Shared memory;
      run(params, group, memory);
    } else {
      static_assert(sizeof(Shared) <= Config::kSharedBytes,
                    "the builder reserved too little work-group memory");
      run(params, group, *static_cast<Shared*>(group.memory()));
    }
  }

  // An entry point whose stack may be small calls this one, with memory of its own.
  template <class Params>
  AG_DEVICE static void run(const Params& params, const Group& group, Shared& shared) {
    static_assert(contract::Scheduler<Scheduler, Params, Group>, "the scheduler breaks contract::Scheduler");
    static_assert(contract::Sink<Sink, Params, Group, typename Scheduler::Tile>,
                  "the sink breaks contract::Sink");
    static_assert(contract::Mainloop<Mainloop, Params, Group, Scheduler, Sink>,
                  "the mainloop breaks contract::Mainloop");
    // An earlier kernel of the call may have stopped, and left this one's inputs unwritten.
    if (stopped<Config>(group)) return;
    Sink sink(params, group, shared.sink);
    // Set-up that has a long latency goes first, to overlap with working out the first tile.
    if constexpr (requires { Mainloop::start(params, shared.mainloop, sink); })
      Mainloop::start(params, shared.mainloop, sink);
    Scheduler scheduler(params, group);
    Mainloop::run(params, group, shared.mainloop, scheduler, sink);
  }
};

}  // namespace anygemm
