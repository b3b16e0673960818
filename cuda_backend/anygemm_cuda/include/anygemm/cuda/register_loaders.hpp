// Loaders in which kThreads threads fill a stage through their registers, for what cp.async cannot copy.
#pragma once

#include "shared_tile.hpp"

namespace anygemm {

template <class Derived, class Stage_, int kThreads>
struct SynchronousLoader {
  using Stage = Stage_;
  static constexpr int kArrivals = kThreads;
  static constexpr bool kUsesThreads = true;

  template <class Operand, class Tile>
  AG_DEVICE static auto open(const Operand& operand, const Tile& tile, Range rows, u32 thread) {
    return [&operand, &tile, rows, thread](Range k, Stage& stage)
               AG_INLINE { Derived::load(operand, tile, operand.window(tile, rows, k), stage, thread); };
  }

  AG_DEVICE static void arrive(u32 barrier) {
    asm volatile("{.reg .b64 state; mbarrier.arrive.shared.b64 state, [%0];}" ::"r"(barrier) : "memory");
  }
};

// The slowest loader, which takes any operand and converts on the way.
template <class Stage, int kThreads>
struct RegisterLoader : SynchronousLoader<RegisterLoader<Stage, kThreads>, Stage, kThreads> {
  template <class Operand, class Tile, class Window>
  AG_DEVICE static void load(const Operand&, const Tile&, const Window window, Stage& stage, u32 thread) {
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

// For contiguous lines at any address. Each 16 bytes of the stage are cut out of the two aligned pieces of
// memory that hold them. A chunk in flight takes nine registers.
template <class Stage, int kThreads, int kMostInFlight>
struct RealigningLoader
    : SynchronousLoader<RealigningLoader<Stage, kThreads, kMostInFlight>, Stage, kThreads> {
  using T = typename Stage::Element;
  using Words = Vec<u32, 4>;
  static constexpr int kRun = 16 / sizeof(T);
  // A thread keeps to one position in its lines. Few threads are left over, unless a line has an odd length.
  static constexpr int kAcross = Stage::kLength / kRun, kDown = kThreads / kAcross;
  static constexpr int kChunks = ceil_div(Stage::kLines, kDown),
                       kInFlight = ceil_div(kChunks, ceil_div(kChunks, kMostInFlight));

  template <class Operand, class Tile, class Window>
  AG_DEVICE static void load(const Operand& operand, const Tile& tile, const Window window, Stage& stage,
                             u32 thread) {
    if (kThreads % kAcross && thread >= kDown * kAcross) return;
    const int offset = thread % kAcross * kRun, count = least(greatest(window.length - offset, 0), kRun);
    const Words kept = first_bytes(count * sizeof(T));
    const Bounds bounds(operand.tensor.matrix(tile));

    AG_NO_UNROLL
    for (int first = thread / kAcross; first < Stage::kLines; first += kInFlight * kDown) {
      Words low[kInFlight], high[kInFlight];
      u32 shifts[kInFlight];
      bool at_an_end = false;
      AG_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const auto line = window.line(first + i * kDown);
        const u64 address = reinterpret_cast<u64>(line.address(0, offset));
        const bool exists = line.lines && count, safe = bounds.surround(address);
        at_an_end |= exists && !safe;
        shifts[i] = address;
        low[i] = read(address & ~15ull, exists && safe);
        high[i] = read((address & ~15ull) + 16, exists && safe && address % 16);
      }
      AG_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const int line = first + i * kDown;
        if (Stage::kLines % (kInFlight * kDown) && line >= Stage::kLines) break;
        store<4>(reinterpret_cast<u32*>(stage.at(line, offset)), cut_out(low[i], high[i], shifts[i]) & kept);
      }
      if (!at_an_end) continue;
      AG_NO_UNROLL
      for (int index = first; index < least(first + kInFlight * kDown, Stage::kLines); index += kDown) {
        const auto line = window.line(index);
        if (line.lines && !bounds.surround(reinterpret_cast<u64>(line.address(0, offset))))
          store<kRun>(stage.at(index, offset), line.template gather<kRun>(0, offset));
      }
    }
  }

 private:
  // The aligned pieces at the two ends of a matrix reach outside it, so those go an element at a time.
  struct Bounds {
    u64 lowest, room;

    template <class Matrix>
    AG_DEVICE explicit Bounds(const Matrix& matrix) {
      const i64 reach = (matrix.lines - 1) * matrix.pitch;
      const u64 begin = reinterpret_cast<u64>(matrix.data + least<i64>(reach, 0));
      const u64 end = reinterpret_cast<u64>(matrix.data + greatest<i64>(reach, 0) + matrix.length);
      lowest = (begin + 15) & ~15ull;
      room = greatest<i64>((end & ~15ull) - 16 - lowest, 0);
    }

    AG_DEVICE bool surround(u64 address) const { return address - lowest < room; }
  };

  AG_DEVICE static Words read(u64 address, bool wanted) {
    Words words = zeros<u32, 4>();
    asm volatile(
        "{.reg .pred wanted; setp.ne.u32 wanted, %5, 0; @wanted ld.global.v4.u32 {%0, %1, %2, %3}, [%4];}"
        : "+r"(words.lanes[0]), "+r"(words.lanes[1]), "+r"(words.lanes[2]), "+r"(words.lanes[3])
        : "l"(address), "r"(u32(wanted)));
    return words;
  }

  // By two words, by one, and by what is left: registers cannot be indexed.
  AG_DEVICE static Words cut_out(const Words& low, const Words& high, u32 shift) {
    u32 words[8] = {low[0], low[1], low[2], low[3], high[0], high[1], high[2], high[3]};
    AG_UNROLL
    for (int i = 0; i < 6; ++i) words[i] = shift & 8 ? words[i + 2] : words[i];
    AG_UNROLL
    for (int i = 0; i < 5; ++i) words[i] = shift & 4 ? words[i + 1] : words[i];
    Words result;
    AG_UNROLL
    for (int i = 0; i < 4; ++i) result.set(i, __funnelshift_r(words[i], words[i + 1], 8 * shift));
    return result;
  }

  AG_DEVICE static Words first_bytes(int bytes) {
    Words result;
    AG_UNROLL
    for (int i = 0; i < 4; ++i) result.set(i, __funnelshift_lc(~0u, 0, greatest(8 * bytes - 32 * i, 0)));
    return result;
  }
};

}  // namespace anygemm
