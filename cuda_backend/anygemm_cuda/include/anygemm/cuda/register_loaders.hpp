// Loaders in which kThreads threads fill a stage through their registers, for what cp.async cannot copy.
#pragma once

#include "shared_tile.hpp"

namespace anygemm {

template <class Stage_, int kThreads>
struct SynchronousLoader {
  using Stage = Stage_;
  static constexpr int kArrivals = kThreads;
  static constexpr bool kUsesThreads = true;

  AG_DEVICE static void arrive(u32 barrier) {
    asm volatile("{.reg .b64 state; mbarrier.arrive.shared.b64 state, [%0];}" ::"r"(barrier) : "memory");
  }
};

// The slowest loader, which takes any operand and converts on the way.
template <class Stage, int kThreads>
struct RegisterLoader : SynchronousLoader<Stage, kThreads> {
  template <class Operand, class Tile>
  AG_DEVICE static auto open(const Operand& operand, const Tile& tile, Range rows, u32 thread) {
    return [&operand, &tile, rows, thread](Range k, Stage& stage)
               AG_INLINE { load<Operand>(operand.window(tile, rows, k), stage, thread); };
  }

 private:
  // Codes are taken a chunk of the stage at a time.
  template <class Operand, class Window>
    requires kExpands<Window>
  AG_DEVICE static void load(const Window window, Stage& stage, u32 thread) {
    using T = typename Stage::Element;
    constexpr int kRun = 16 / sizeof(T), kAcross = Stage::kLength / kRun, kRuns = Stage::kLines * kAcross;
    constexpr int kInFlight = Window::template kHasRuns<kRun> ? 4 : 1;
    AG_NO_UNROLL
    for (u32 first = thread; first < kRuns; first += kInFlight * kThreads) {
      typename Window::template Held<kRun> held[kInFlight];
      AG_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const u32 run = first + i * kThreads;
        held[i] = window.template hold<kRun, false>(run / kAcross, run % kAcross * kRun);
      }
      AG_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const u32 run = first + i * kThreads;
        if (run < kRuns)
          store<kRun>(stage.at(run / kAcross, run % kAcross * kRun), convert<T>(held[i].expanded()));
      }
    }
  }

  template <class Operand, class Window>
  AG_DEVICE static void load(const Window window, Stage& stage, u32 thread) {
    using T = typename Stage::Element;
    // A warp's runs are adjacent, so short ones coalesce best where the source is not aligned.
    constexpr int kRun = greatest<int>(1, 4 / sizeof(T)), kAcross = Stage::kLength / kRun;
    constexpr int kRuns = Stage::kLines * kAcross, kInFlight = 8 / kRun * 2;
    AG_NO_UNROLL
    for (u32 first = thread; first < kRuns; first += kInFlight * kThreads) {
      Vec<typename Operand::Element, kRun> held[kInFlight];
      AG_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const u32 run = first + i * kThreads;
        held[i] = window.template gather<kRun>(run / kAcross, run % kAcross * kRun);
      }
      AG_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const u32 run = first + i * kThreads;
        if (run < kRuns) store<kRun>(stage.at(run / kAcross, run % kAcross * kRun), convert<T>(held[i]));
      }
    }
  }
};

}  // namespace anygemm
