// The Ampere pipeline: every warp both loads and multiplies. Several slabs of K are in flight to shared
// memory, and the fragments of the next step are in flight to registers, while one step is multiplied.
#pragma once

#include "../cuda/sinks.hpp"
#include "../cuda/thread_loaders.hpp"
#include "mma.hpp"

namespace anygemm::sm80 {

template <class Config, class LoaderA, class LoaderB, class Atom>
struct Mainloop {
  static constexpr int kStages = Config::kStages;

  struct Shared {
    typename LoaderA::Stage a[kStages];
    typename LoaderB::Stage b[kStages];
  };

  template <class Params, class Scheduler, class Sink>
  AG_DEVICE static void run(const Params& params, const Group& group, Shared& shared, Scheduler& scheduler,
                            Sink& sink) {
    static_assert(contract::Loader<LoaderA, decltype(Params::a), typename Scheduler::Tile> &&
                      contract::Loader<LoaderB, decltype(Params::b), typename Scheduler::Tile>,
                  "a loader breaks contract::Loader");
    constexpr int kWarpsDown = Config::kTileM / Config::kBlockM;
    const int row = warp_index() % kWarpsDown * Config::kBlockM,
              col = warp_index() / kWarpsDown * Config::kBlockN;

    group.await_inputs();
    for (; !scheduler.done(); scheduler.advance()) {
      const auto tile = scheduler.tile();
      const auto load_a = LoaderA::open(operand_for(params.a, tile), tile, tile.rows, group.item());
      const auto load_b = LoaderB::open(operand_for(params.b, tile), tile, tile.cols, group.item());
      i64 next_k = tile.k_begin;
      const auto start_load = [&](int stage) {
        if (next_k < tile.k_end) {
          const Range slab{next_k, tile.depth_at(next_k, Config::kTileK)};
          load_a(slab, shared.a[stage]);
          load_b(slab, shared.b[stage]);
        }
        next_k += Config::kTileK;
        asm volatile("cp.async.commit_group;" ::: "memory");  // even if empty: the waits count groups
      };
      const auto await_oldest_load = [&] {
        asm volatile("cp.async.wait_group %0;" ::"n"(kStages - 2) : "memory");
        group.barrier();
      };

      AG_NO_UNROLL
      for (int stage = 0; stage < kStages - 1; ++stage) start_load(stage);
      sink.anticipate(tile, group.item(), Config::kItems);
      await_oldest_load();

      Accumulators acc = {};
      Fragments fragments[2];
      int stage = 0, free_stage = kStages - 1;
      fragments[0].load(shared, stage, row, col, 0);
      AG_NO_UNROLL
      for (i64 left = tile.k_end - tile.k_begin; left > 0; left -= Config::kTileK) {
        AG_UNROLL
        for (int step = 0; step < kSteps; ++step) {
          if (step == kSteps - 1) {
            await_oldest_load();  // past this barrier, everyone has also finished reading `stage`
            free_stage = stage;
            stage = stage + 1 == kStages ? 0 : stage + 1;
          }
          fragments[(step + 1) % 2].load(shared, stage, row, col, (step + 1) % kSteps);
          fragments[step % 2].multiply_into(acc);
          if (step == 0) start_load(free_stage);
        }
      }
      drain_strips<Config, 16>(tile, sink, row, col, acc);
      end_tile<Config>(sink, tile, group);
      group.barrier();  // the next tile's loads overwrite what a slower warp may still be reading
    }
    sink.finish();
  }

 private:
  using FragmentA = Fragment<typename LoaderA::Stage::Element, false>;
  using FragmentB = Fragment<typename LoaderB::Stage::Element, true>;
  static constexpr int kSteps = Config::kTileK / FragmentA::kStepK;
  static constexpr int kDown = Config::kBlockM / 16, kAcross = Config::kBlockN / 16;
  static_assert(kSteps % 2 == 0, "the two sets of fragments must alternate");

  using Accumulators = typename Config::Accumulator[kDown][kAcross * 8];

  // One step of K for a warp's block.
  struct Fragments {
    FragmentA a[kDown];
    FragmentB b[kAcross];

    AG_DEVICE void load(const Shared& shared, int stage, int row, int col, int step) {
      AG_UNROLL
      for (int i = 0; i < kDown; ++i) a[i].load(shared.a[stage], row + 16 * i, step);
      AG_UNROLL
      for (int j = 0; j < kAcross; ++j) b[j].load(shared.b[stage], col + 16 * j, step);
    }

    AG_DEVICE void multiply_into(Accumulators& acc) const {
      AG_UNROLL
      for (int i = 0; i < kDown; ++i) {
        AG_UNROLL
        for (int j = 0; j < 2 * kAcross; ++j) {
          Atom::multiply(&acc[i][4 * j], Atom::prepare(a[i]), Atom::prepare(b[j / 2]), j % 2);
        }
      }
    }
  };
};

}  // namespace anygemm::sm80
