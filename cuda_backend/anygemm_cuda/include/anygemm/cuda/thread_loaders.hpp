// Loaders in which kThreads threads fill a stage from an operand's windows. Both CUDA mainloops use them.
#pragma once

#include "shared_tile.hpp"

namespace anygemm {

// cp.async moves 4, 8 or 16 aligned bytes without passing through registers, and pads a short run with zeros.
template <class Stage_, int kThreads>
struct AsyncCopyLoader {
  using Stage = Stage_;
  static constexpr int kArrivals = kThreads;
  static constexpr bool kUsesThreads = true;

  template <class Operand, class Tile>
  AG_DEVICE static void load(const Operand& operand, const Tile& tile, Range rows, Range k, Stage& stage,
                             u32 thread) {
    constexpr int kSize = sizeof(typename Operand::Element), kRun = least(Operand::kAccess, 16 / kSize);
    // Neighbouring threads take neighbouring runs of a block's lines, and all step down by the same number of
    // lines.
    constexpr int kAcross = Stage::kBlockLength / kRun, kDown = kThreads / kAcross;
    const u32 first_line = thread / kAcross, first = thread % kAcross * kRun, base = shared_address(&stage);
    const auto window = operand.window(tile, rows, k);
    const auto* from = window.address(first_line, first);
    // The swizzle repeats every eight lines, so most of this is a constant.
    const auto offset = [&](int line, int block) {
      return Stage::offset(first_line + line % 8, first) + Stage::plain_offset(line / 8 * 8, block);
    };

    if (window.lines == Stage::kLines && window.length == Stage::kLength) {
      AG_UNROLL
      for (int line = 0; line < Stage::kLines; line += kDown, from += kDown * window.pitch) {
        if (line + kDown > Stage::kLines && line + first_line >= Stage::kLines) break;
        AG_UNROLL
        for (int block = 0; block < Stage::kLength; block += Stage::kBlockLength) {
          copy<kRun * kSize>(base + offset(line, block), from + block, kRun * kSize);
        }
      }
      return;
    }

    AG_NO_UNROLL  // or the compiler would fold both paths into one, and whole tiles would pay for edges
    for (int line = 0; line + first_line < Stage::kLines; line += kDown, from += kDown * window.pitch) {
      // A short run is read whole before it is padded, and after the line at the highest address the array
      // may end.
      const bool topmost =
          first_line + line == (window.pitch > 0 ? window.lines - 1 : 0) || window.pitch == 0;
      AG_UNROLL
      for (int block = 0; block < Stage::kLength; block += Stage::kBlockLength) {
        const int count = least(greatest(window.remaining(first_line + line, first + block), 0), kRun);
        if (topmost && count % kRun) {
          copy_elements<kRun>(stage.at(first_line + line, first + block), from + block, count);
        } else {
          copy<kRun * kSize>(base + offset(line, block), from + block, count * kSize);
        }
      }
    }
  }

  // Arrives at an mbarrier once this thread's copies have landed.
  AG_DEVICE static void arrive(u32 barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
  }

 private:
  template <int kRun, class T>
  AG_DEVICE static void copy_elements(T* to, const T* from, int count) {
    AG_NO_UNROLL
    for (int i = 0; i < kRun; ++i) to[i] = i < count ? from[i] : T{};
    __threadfence_block();  // `arrive` vouches only for asynchronous copies
  }

  template <int kBytes>
  AG_DEVICE static void copy(u32 to, const void* from, int present) {
    if constexpr (kBytes == 16) {
      asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(present)
                   : "memory");
    } else {
      asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(to), "l"(from), "n"(kBytes),
                   "r"(present)
                   : "memory");
    }
  }
};

// Through registers: the slowest loader, which takes any strides and converts on the way.
template <class Stage_, int kThreads>
struct RegisterLoader {
  using Stage = Stage_;
  static constexpr int kArrivals = kThreads;
  static constexpr bool kUsesThreads = true;

  template <class Operand, class Tile>
  AG_DEVICE static void load(const Operand& operand, const Tile& tile, Range rows, Range k, Stage& stage,
                             u32 thread) {
    using T = typename Stage::Element;
    // A warp's runs are adjacent, so short ones coalesce best where the source is not aligned.
    constexpr int kRun = greatest<int>(1, 4 / sizeof(T)), kAcross = Stage::kLength / kRun;
    constexpr int kRuns = Stage::kLines * kAcross, kInFlight = 8 / kRun * 2;
    const auto window = operand.window(tile, rows, k);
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

  AG_DEVICE static void arrive(u32 barrier) {
    asm volatile("{.reg .b64 state; mbarrier.arrive.shared.b64 state, [%0];}" ::"r"(barrier) : "memory");
  }
};

}  // namespace anygemm
