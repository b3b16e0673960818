// Loaders in which kThreads threads fill a stage with cp.async, which moves 4, 8 or 16 aligned bytes without
// passing through registers, and pads a short run with zeros.
#pragma once

#include "shared_tile.hpp"

namespace anygemm {

template <class Stage_, int kThreads>
struct AsyncLoader {
  using Stage = Stage_;
  static constexpr int kArrivals = kThreads;
  static constexpr bool kUsesThreads = true;

  // Arrives at an mbarrier once this thread's copies have landed.
  AG_DEVICE static void arrive(u32 barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
  }

 protected:
  // Neighbouring threads take neighbouring runs of a block's lines, and all step down by the same number of
  // lines.
  template <class Operand, int kMostAcross = 32>
  struct Share {
    static constexpr int kSize = sizeof(typename Operand::Element),
                         kRun = least(Operand::kAccess, 16 / kSize);
    static constexpr int kAcross = least(kMostAcross, Stage::kBlockLength / kRun), kDown = kThreads / kAcross;

    u32 first_line, first;

    AG_DEVICE explicit Share(u32 thread) : first_line(thread / kAcross), first(thread % kAcross * kRun) {}

    AG_DEVICE bool has(int line) const {
      return line + kDown <= Stage::kLines || line + first_line < Stage::kLines;
    }

    // The swizzle repeats every eight lines, so most of this is a constant.
    AG_DEVICE u32 address(const Stage& stage, int line, int along) const {
      const int in_block = along % Stage::kBlockLength;
      return shared_address(&stage) + Stage::offset(first_line + line % 8, first + in_block) +
             Stage::plain_offset(line / 8 * 8, along - in_block);
    }
  };

  // 16 bytes that take no room in L2 from anything else.
  AG_DEVICE static void stream(u32 to, const void* from, int present) {
    asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;" ::"r"(to),
                 "l"(from), "r"(present), "l"(evict_first())
                 : "memory");
  }

  // kReread keeps the bytes in L1 too.
  template <int kBytes, bool kReread = false>
  AG_DEVICE static void copy(u32 to, const void* from, int present) {
    if constexpr (kBytes == 16 && !kReread) {
      asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(present)
                   : "memory");
    } else {
      asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %2, %3;" ::"r"(to), "l"(from), "n"(kBytes),
                   "r"(present)
                   : "memory");
    }
  }
};

// For a strided operand.
template <class Stage, int kThreads>
struct AsyncCopyLoader : AsyncLoader<Stage, kThreads> {
  using Base = AsyncLoader<Stage, kThreads>;

  template <class Operand, class Tile>
  AG_DEVICE static auto open(const Operand& operand, const Tile& tile, Range rows, u32 thread) {
    return [&operand, &tile, rows, thread](Range k, Stage& stage) AG_INLINE {
      load(typename Base::template Share<Operand>(thread), operand.window(tile, rows, k), stage);
    };
  }

 private:
  template <class Share, class Window>
  AG_DEVICE static void load(const Share share, const Window window, Stage& stage) {
    constexpr int kSize = Share::kSize, kRun = Share::kRun, kDown = Share::kDown;
    const u32 first_line = share.first_line, first = share.first;
    const auto* from = window.address(first_line, first);

    if (window.lines == Stage::kLines && window.length == Stage::kLength) {
      AG_UNROLL
      for (int line = 0; line < Stage::kLines; line += kDown, from += kDown * window.pitch) {
        if (!share.has(line)) break;
        AG_UNROLL
        for (int block = 0; block < Stage::kLength; block += Stage::kBlockLength)
          Base::template copy<kRun * kSize>(share.address(stage, line, block), from + block, kRun * kSize);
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
          auto* const to = stage.at(first_line + line, first + block);
          AG_NO_UNROLL
          for (int i = 0; i < kRun; ++i) to[i] = i < count ? from[block + i] : typename Stage::Element{};
          __threadfence_block();  // `arrive` vouches only for asynchronous copies
        } else {
          Base::template copy<kRun * kSize>(share.address(stage, line, block), from + block, count * kSize);
        }
      }
    }
  }
};

// For an indirect operand. Each thread looks its rows up once for a tile.
template <class Stage, int kThreads>
struct IndirectCopyLoader : AsyncLoader<Stage, kThreads> {
  using Base = AsyncLoader<Stage, kThreads>;

  template <class Operand, class Tile>
  AG_DEVICE static auto open(const Operand& operand, const Tile& tile, Range, u32 thread) {
    using Share = typename Base::template Share<Operand, 8>;  // more across would be more rows for each
    constexpr int kDown = Share::kDown, kRows = ceil_div(Stage::kLines, kDown),
                  kBytes = Share::kRun * Share::kSize;
    const Share share(thread);
    typename Operand::Row rows[kRows];
    AG_UNROLL
    for (int i = 0; i < kRows; ++i) rows[i] = operand.row(tile, share.first_line + i * kDown);

    return [&operand, &tile, share, rows](Range k, Stage& stage) AG_INLINE {
      AG_UNROLL
      for (int along = 0; along < Stage::kLength; along += Share::kAcross * Share::kRun) {
        const auto column = operand.column(tile, k.first + along + share.first);
        AG_UNROLL
        for (int i = 0; i < kRows; ++i) {
          if (!share.has(i * kDown)) break;
          const auto from = operand.locate(rows[i], column);
          Base::template copy<kBytes, Operand::kRereads>(share.address(stage, i * kDown, along), from.address,
                                                         least(from.count, Share::kRun) * Share::kSize);
        }
      }
    };
  }
};

}  // namespace anygemm
