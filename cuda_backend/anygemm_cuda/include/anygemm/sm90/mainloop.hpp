// The Hopper pipeline. A block is persistent, and its warp groups specialise: producers only load, running
// as far ahead as the ring allows, and consumers only multiply and store. Where threads do the loading, two
// producers may take slabs in turn, so that one works while the other waits for memory.
//
// Consumers either split each tile's rows between them, or (ping-pong) take whole tiles in turn, so that
// one's epilogue runs under the other's multiply.
#pragma once

#include "../cuda/mirror.hpp"
#include "../cuda/relay.hpp"
#include "../cuda/thread_loaders.hpp"
#include "ring.hpp"
#include "staged_sinks.hpp"
#include "tma.hpp"
#include "wgmma.hpp"

namespace anygemm::sm90 {

template <class Sum, int kStrips, int kCount>
Sum first_of(const Sum (&strips)[kStrips][kCount]);

template <class Config, class LoaderA, class LoaderB, class Atom>
struct Mainloop {
  static constexpr int kStages = Config::kStages, kClusterSize = Config::kClusterM * Config::kClusterN;
  static constexpr int kProducers = Config::kProducers, kWarpsOnTile = Config::kTileM / Config::kBlockM * 4;
  static constexpr bool kThreadsLoad = LoaderA::kUsesThreads || LoaderB::kUsesThreads;
  static constexpr bool kWgmmaReadsWhatThreadsWrote =
      (LoaderA::kUsesThreads && !kHoldsCodes<typename LoaderA::Stage>) || LoaderB::kUsesThreads;
  static constexpr bool kWarpsShareRows = Config::kTileM < 64;
  static constexpr bool kClearsShortSlabs =
      Config::kRaggedK && !(LoaderA::kUsesThreads && LoaderB::kUsesThreads);
  static constexpr bool kAtomReadsStages = requires { requires Atom::kReadsStages; };
  // An atom may have to prepare each stage of B. Where TMA loads, the producer's idle warps do that for it.
  static constexpr bool kPrepares = requires { &LoaderB::Stage::low; };
  static constexpr bool kHelpersPrepare = kPrepares && !kThreadsLoad && !kClearsShortSlabs;
  using Sum = decltype(first_of(Atom{}.acc));
  using StageRing = Ring<kStages, kClusterSize>;

  struct Shared {
    typename LoaderA::Stage a[kStages];
    typename LoaderB::Stage b[kStages];
    typename StageRing::Barriers barriers;
    If<kHelpersPrepare, u64[kStages], Nothing> prepared;
    If<kWarpsShareRows, Sum[Config::kTileN / 2][128], Nothing> exchange;
  };

  template <class Params, class Sink>
  AG_DEVICE static void start(const Params& params, Shared& shared, Sink& sink) {
    if (warp_index() == 0 && elect_one()) {
      if constexpr (!LoaderA::kUsesThreads) LoaderA::start(params.a);
      if constexpr (!LoaderB::kUsesThreads) LoaderB::start(params.b);
      StageRing(shared.barriers).init(LoaderA::kArrivals + LoaderB::kArrivals, kWarpsOnTile);
      if constexpr (kHelpersPrepare) {
        for (u64& barrier : shared.prepared) init_barrier(shared_address(&barrier), kHelpers);
      }
      sink.start();
    }
  }

  template <class Params, class Scheduler, class Sink>
  AG_DEVICE static void run(const Params& params, const Group& group, Shared& shared, Scheduler& scheduler,
                            Sink& sink) {
    static_assert(contract::Loader<LoaderA, decltype(Params::a), typename Scheduler::Tile> &&
                      contract::Loader<LoaderB, decltype(Params::b), typename Scheduler::Tile>,
                  "a loader breaks contract::Loader");
    const StageRing ring(shared.barriers);
    const u32 warp = warp_index();
    group.barrier();
    if constexpr (kClusterSize > 1) sync_cluster();
    group.await_inputs();

    if (warp < 4 * kProducers) {
      set_registers<Config::kProducerRegisters>();
      if constexpr (kHelpersPrepare) {
        if (warp > 0) return prepare(shared, ring, scheduler, group.item() - 32);
      }
      if (kThreadsLoad || (warp == 0 && elect_one()))
        produce(params, shared, ring, scheduler, warp / 4, group.item() % 128);
    } else {
      set_registers<Config::kConsumerRegisters>();
      consume(shared, ring, scheduler, sink, warp / 4 - kProducers, warp % 4);
    }
  }

 private:
  static constexpr int kHelpers = 96;

  template <int kCount>
  AG_DEVICE static void set_registers() {
    constexpr int kAtLaunch = least(255, 65536 / Config::kItems / 8 * 8);
    if constexpr (kCount < kAtLaunch) warp_group_shrink_registers<kCount>();
    if constexpr (kCount > kAtLaunch) warp_group_grow_registers<kCount>();
  }

  // An empty K is one slab of zeros.
  template <class Tile>
  AG_DEVICE static u32 slabs_of(const Tile& tile) {
    return greatest<u32>(1, ceil_div<i64>(tile.k_end - tile.k_begin, Config::kTileK));
  }

  template <class Params, class Scheduler>
  AG_DEVICE static void produce(const Params& params, Shared& shared, StageRing ring, Scheduler& scheduler,
                                u32 producer, u32 thread) {
    const auto is_mine = [&] { return kProducers == 1 || ring.stage() % kProducers == producer; };
    while (!scheduler.done()) {
      const auto tile = scheduler.tile();
      if constexpr (kThreadsLoad) scheduler.advance();  // early, as it may read memory
      const auto load_a = LoaderA::open(operand_for(params.a, tile), tile, tile.rows, thread);
      const auto load_b = LoaderB::open(operand_for(params.b, tile), tile, tile.cols, thread);
      i64 k = tile.k_begin;
      AG_NO_UNROLL
      do {
        if (is_mine()) {
          const Range slab{k, tile.depth_at(k, Config::kTileK)};
          ring.await_free();
          fill<LoaderA>(load_a, slab, shared.a[ring.stage()], ring.full_barrier(), thread);
          fill<LoaderB>(load_b, slab, shared.b[ring.stage()], ring.full_barrier(), thread);
        }
        ring.advance();
      } while ((k += Config::kTileK) < tile.k_end);
      if constexpr (!kThreadsLoad) scheduler.advance();  // late, as there are no registers for two tiles
    }
    // Other blocks arrive at this one's barriers, and copies at its stages: it must not end before they have.
    if constexpr (kClusterSize > 1 || kThreadsLoad) {
      for (int stage = 0; stage < kStages; ++stage, ring.advance()) {
        if (is_mine()) ring.await_free();
      }
    }
  }

  template <class Loader, class Load>
  AG_DEVICE static void fill(const Load& load, Range slab, typename Loader::Stage& stage, u32 barrier,
                             u32 thread) {
    if constexpr (Loader::kUsesThreads) {
      load(slab, stage);
      Loader::arrive(barrier);
    } else if (!kThreadsLoad || thread == 0) {
      load(slab, stage, barrier);
    }
  }

  template <class Scheduler>
  AG_DEVICE static void prepare(Shared& shared, StageRing ring, Scheduler& scheduler, u32 thread) {
    for (; !scheduler.done(); scheduler.advance()) {
      AG_NO_UNROLL
      for (u32 left = slabs_of(scheduler.tile()); left > 0; --left, ring.advance()) {
        ring.await_full();
        Atom::template prepare<kHelpers>(shared.b[ring.stage()], thread);
        arrive(shared_address(shared.prepared + ring.stage()));
      }
    }
  }

  // Both stages are cleared, because zero times a NaN from beyond the end of K would not be zero.
  template <class Barrier>
  AG_DEVICE static void clear_past(int depth, Shared& shared, u32 stage, u32 thread, Barrier barrier) {
    if constexpr (!LoaderA::kUsesThreads)
      LoaderA::clear_past(depth, shared.a[stage], thread, kWarpsOnTile * 32);
    if constexpr (!LoaderB::kUsesThreads)
      LoaderB::clear_past(depth, shared.b[stage], thread, kWarpsOnTile * 32);
    fence_async_proxy();
    barrier();
  }

  // In a low tile, each warp has summed a part of every slab. This leaves the whole sums with the first
  // warps. The others' rows are past the end of the tile.
  template <int kCount, class Barrier>
  AG_DEVICE static void add_parts(Sum (&sums)[kCount], Shared& shared, u32 thread, Barrier barrier) {
    AG_UNROLL
    for (int i = 0; i < kCount; ++i) shared.exchange[i][thread] = sums[i];
    barrier();
    AG_UNROLL
    for (int i = kCount; i < 64 / Config::kTileM * kCount; ++i) {
      const Vec<Sum, 1> other = shared.exchange[i % kCount][(thread + i / kCount * Config::kTileM * 2) % 128];
      sums[i % kCount] = (other + Vec<Sum, 1>(sums[i % kCount]))[0];
    }
    barrier();
  }

  template <class Scheduler, class Sink>
  AG_DEVICE static void consume(Shared& shared, StageRing ring, Scheduler& scheduler, Sink& sink,
                                u32 consumer, u32 warp) {
    const u32 row = Config::kPingPong ? 0 : consumer * Config::kBlockM;
    const u32 thread = (row / Config::kBlockM * 4 + warp) * 32 + lane_index();
    const auto barrier = [&] { named_barrier_wait(3 + Config::kPingPong * consumer, kWarpsOnTile * 32); };
    constexpr bool kRelays = requires { scheduler.relay(); };
    const u32 relay = blockIdx.x * kWarpsOnTile + thread / 32;
    for (u32 turn = 0; !scheduler.done(); ++turn) {
      auto tile = scheduler.tile();
      if constexpr (Config::kPingPong) tile.turn = consumer;
      const u32 slabs = slabs_of(tile);
      scheduler.advance();
      if (Config::kPingPong && turn % 2 != consumer) {
        ring.skip(slabs);
        continue;
      }
      sink.anticipate(tile, thread, kWarpsOnTile * 32);
      // A barrier tells only two phases apart, so the other consumer must have caught up with this cursor.
      if (Config::kPingPong && turn > 0) named_barrier_wait(1 + consumer, 256);

      Atom atom;
      if constexpr (kRelays) {
        AG_UNROLL
        for (auto& strip : atom.acc) {
          AG_UNROLL
          for (Sum& sum : strip) sum = {};
        }
        if (scheduler.resumes(tile))
          relay_for(atom.acc, scheduler.relay(), relay - kClusterSize * kWarpsOnTile).take(atom.acc);
        if constexpr (sizeof(Sum) == 4) {
          AG_UNROLL
          for (auto& strip : atom.acc) pin(strip);
        }
      }
      u32 previous = 0;
      AG_ASSUME(slabs > 0);
      AG_NO_UNROLL
      for (u32 slab = 0; slab < slabs; ++slab, ring.advance()) {
        ring.await_full();
        if constexpr (kClearsShortSlabs) {
          const int depth = tile.depth_at(tile.k_begin + i64(slab) * Config::kTileK, Config::kTileK);
          if (depth < Config::kTileK) clear_past(depth, shared, ring.stage(), thread, barrier);
        }
        if constexpr (kWgmmaReadsWhatThreadsWrote) fence_async_proxy();
        if constexpr (kHelpersPrepare) {
          ring.await_own(shared.prepared);
        } else if constexpr (kPrepares) {
          Atom::template prepare<kWarpsOnTile * 32>(shared.b[ring.stage()], thread);
          barrier();
        }
        atom.multiply(shared.a[ring.stage()], shared.b[ring.stage()], row, !kRelays && slab == 0);
        // The release would not wait for the atom's last reads, and TMA could then overwrite what they want.
        if constexpr (kAtomReadsStages) fence_async_proxy(), __syncwarp();
        if (!Atom::kOverlapsSlabs || slab > 0)
          ring.warp_release(Atom::kOverlapsSlabs ? previous : ring.stage());
        previous = ring.stage();
      }
      if (Config::kPingPong && !scheduler.done()) named_barrier_arrive(2 - consumer, 256);
      atom.finish();
      if (Atom::kOverlapsSlabs) ring.warp_release(previous);

      if constexpr (kRelays) {
        if (scheduler.hands_over(tile)) {
          relay_for(atom.acc, scheduler.relay(), relay).give(atom.acc);
          continue;
        }
      }
      if constexpr (kWarpsShareRows) add_parts(atom.acc[0], shared, thread, barrier);
      if constexpr (requires { atom.results(); }) {
        drain(tile, sink, row + 16 * warp, atom.results());
      } else {
        drain(tile, sink, row + 16 * warp, atom.acc);
      }
      sink.end_tile(tile, thread, kWarpsOnTile * 32, barrier);
    }
    sink.finish();
  }

  template <class Tile, class Sink, class Strips>
  AG_DEVICE static void drain(const Tile& tile, Sink& sink, int row, const Strips& strips) {
    drain_strips<Config, 64>(tile, sink, row, 0, strips);
    if constexpr (kMirrors<Config>) drain_mirrored<Config, 64>(tile, sink, row, strips);
  }
};

}  // namespace anygemm::sm90
