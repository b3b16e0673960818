// The two-stage pipeline that runs on every device: one slab of K is multiplied from work-group memory while
// the next is on its way through registers.
// contracts.hpp says what its copy policies and its atom must provide.
#pragma once

#include "../kernel.hpp"

namespace anygemm::universal {

// Some atoms hand on each row as soon as the last slab has been added to it, while it is still in the cache.
template <class Config>
constexpr bool kDrainsEarly = requires { requires Config::kDrainsEarly; };

// With each slab, such an atom is told where its rows go, and whether this slab is the last.
template <class Tile, class Sink>
struct Outlet {
  const Tile& tile;
  Sink& sink;
  bool is_last;
};
struct NoOutlet {
  static constexpr bool is_last = false;
};

template <class Config, class CopyA, class CopyB, class Atom>
struct Mainloop {
  struct Shared {
    typename CopyA::Stage a;
    typename CopyB::Stage b;
    typename Atom::Memory accumulators;  // not [[no_unique_address]]: NVRTC then misplaces what follows
  };

  template <class Params, class Scheduler, class Sink>
  AG_DEVICE static void run(const Params& params, const Group& group, Shared& shared, Scheduler& scheduler,
                            Sink& sink) {
    using Tile = typename Scheduler::Tile;
    using A = decltype(Params::a);
    using B = decltype(Params::b);
    static_assert(contract::Operand<A, Tile> && contract::Operand<B, Tile>,
                  "an operand breaks contract::Operand");
    static_assert(
        contract::Copy<CopyA, Group, typename A::Window> && contract::Copy<CopyB, Group, typename B::Window>,
        "a copy policy breaks contract::Copy");
    static_assert(contract::Atom<Atom, Group, Tile, typename CopyA::Stage, typename CopyB::Stage, Sink>,
                  "the atom breaks contract::Atom");

    group.await_inputs();
    for (; !scheduler.done(); scheduler.advance()) {
      const auto tile = scheduler.tile();
      CopyA copy_a(group);
      CopyB copy_b(group);
      Atom atom(group, shared.accumulators, tile);

      const auto fetch = [&](i64 k) AG_INLINE {
        const Range slab{k, tile.depth_at(k, Config::kTileK)};
        copy_a.fetch(params.a.window(tile, tile.rows, slab));
        copy_b.fetch(params.b.window(tile, tile.cols, slab));
      };

      fetch(tile.k_begin);
      i64 k = tile.k_begin;
      AG_NO_UNROLL
      do {  // an empty K is one slab of zeros
        if (stopped<Config>(group)) return;
        barrier(group);  // everyone has read the last slab before it is overwritten
        copy_a.commit(shared.a);
        copy_b.commit(shared.b);
        barrier(group);
        if (k + Config::kTileK < tile.k_end) fetch(k + Config::kTileK);  // in flight during the multiply
        const int depth = tile.depth_at(k, Config::kTileK);
        if constexpr (kDrainsEarly<Config>) {
          atom.accumulate(shared.a, shared.b, depth, Outlet<Tile, Sink>{tile, sink, k + depth >= tile.k_end});
        } else {
          atom.accumulate(shared.a, shared.b, depth);
        }
      } while ((k += Config::kTileK) < tile.k_end);
      atom.drain(tile, sink);
      end_tile<Config>(sink, tile, group);
    }
  }

 private:
  AG_DEVICE static void barrier(const Group& group) {
    if constexpr (Config::kItems > 1) group.barrier();
  }
};

}  // namespace anygemm::universal
