// A kernel is a scheduler, a mainloop over two operands, and a sink that holds the epilogue.
#pragma once

#include <anygemm/platform.hpp>

#include "contracts.hpp"
#include "convert.hpp"
#include "operands.hpp"
#include "scheduler.hpp"
#include "sinks.hpp"

namespace anygemm {

template <class Config, class Scheduler, class Mainloop, class Sink>
struct GemmKernel {
  struct Shared {
    typename Mainloop::Shared mainloop;
    [[no_unique_address]] typename Sink::Shared sink;
  };

  template <class Params>
  AG_DEVICE static void run(const Params& params, const Group& group) {
    static_assert(contract::Scheduler<Scheduler, Params, Group>, "the scheduler breaks contract::Scheduler");
    static_assert(contract::Sink<Sink, Params, Group, typename Scheduler::Tile>,
                  "the sink breaks contract::Sink");
    static_assert(contract::Mainloop<Mainloop, Params, Group, Scheduler, Sink>,
                  "the mainloop breaks contract::Mainloop");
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

 private:
  template <class Params>
  AG_DEVICE static void run(const Params& params, const Group& group, Shared& shared) {
    Sink sink(params, group, shared.sink);
    // Set-up that has a long latency goes first, to overlap with working out the first tile.
    if constexpr (requires { Mainloop::start(params, shared.mainloop, sink); })
      Mainloop::start(params, shared.mainloop, sink);
    Scheduler scheduler(params, group);
    Mainloop::run(params, group, shared.mainloop, scheduler, sink);
  }
};

}  // namespace anygemm
