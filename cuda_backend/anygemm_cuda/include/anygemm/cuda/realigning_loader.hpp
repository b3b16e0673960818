// A loader for contiguous lines at any address. Each 16-byte chunk of the stage is cut out of the two aligned
// pieces of memory that hold it.
//
// Registers cannot be indexed, so the cut would cost a dozen selections. But lines kPeriod apart are
// misaligned alike, whatever the pitch: a warp takes only such lines, and branches once to the right cut for
// all of them.
#pragma once

#include "fragments.hpp"
#include "register_loaders.hpp"

namespace anygemm {

// A chunk in flight takes eight registers.
template <class Stage, int kThreads, int kMostInFlight>
class RealigningLoader : public SynchronousLoader<Stage, kThreads> {
  using T = typename Stage::Element;
  using Words = Vec<u32, 4>;
  static constexpr int kRun = 16 / sizeof(T), kPeriod = kRun, kWarps = kThreads / 32;
  // In one step a warp reads eight chunks from each of four lines, for each of the blocks across the stage.
  static constexpr int kBlock = 8 * kRun, kBlocks = ceil_div(Stage::kLength, kBlock), kStep = 4 * kPeriod;
  static constexpr int kAllSteps = ceil_div(Stage::kLines, kStep);
  static constexpr int kParts = ceil_div(kAllSteps, greatest(1, kMostInFlight / kBlocks));
  static constexpr int kSteps = ceil_div(kAllSteps, kParts), kBatches = kPeriod * kParts;
  static constexpr int kTogether =
      least(ceil_div(kBatches, kWarps), greatest(1, kMostInFlight / (kSteps * kBlocks)));

 public:
  template <class Operand, class Tile>
  AG_DEVICE static auto open(const Operand& operand, const Tile& tile, Range rows, u32 thread) {
    const auto whole = operand.window(tile, {rows.first, greatest(rows.count, 0)}, {0, 0});
    const Bounds bounds(operand.tensor.matrix(tile));
    return [&tile, whole, bounds, item = thread](Range k, Stage& stage) AG_INLINE {
      // The empty asm hides these values. Otherwise the compiler would keep all that follows from them in
      // registers for the whole tile, and spill.
      auto window = whole;
      u32 thread = item;
      asm volatile("" : "+r"(thread), "+l"(window.pitch));
      window.data += k.first * (Stage::kAlongK ? 1 : window.pitch);
      (Stage::kAlongK ? window.length : window.lines) = k.count;
      const Lines safe = bounds.safe_lines(window);
      load(window, safe, stage, thread);
      prefetch(window, tile.k_end - k.first, thread);
      if (safe.first > 0) load_elements(window, {0, safe.first}, stage, thread);
      if (safe.end < window.lines) load_elements(window, {safe.end, window.lines}, stage, thread);
    };
  }

 private:
  struct Lines {
    int first, end;
  };

  // Aligned pieces reach up to 32 bytes past a line, which at the two ends of a matrix is outside it.
  struct Bounds {
    u64 begin, end;

    template <class Matrix>
    AG_DEVICE explicit Bounds(const Matrix& matrix) {
      const i64 reach = (matrix.lines - 1) * matrix.pitch;
      begin = (reinterpret_cast<u64>(matrix.data + least<i64>(reach, 0)) + 15) & ~15ull;
      end = reinterpret_cast<u64>(matrix.data + greatest<i64>(reach, 0) + matrix.length) - 32;
    }

    template <class Window>
    AG_DEVICE Lines safe_lines(const Window& window) const {
      const auto at_an_end = [&](int line) {
        const u64 address = reinterpret_cast<u64>(window.address(line, 0));
        return address < begin || address + window.length * sizeof(T) > end;
      };
      const bool first = at_an_end(0), last = at_an_end(window.lines - 1);
      if (!first && !last) return {0, window.lines};
      const int margin = u64(window.pitch + 2 * kRun) > 4 * kRun ? 1 : window.pitch ? 2 * kRun : window.lines;
      const int skipped = first ? least(margin, window.lines) : 0;
      return {skipped, last ? greatest(window.lines - margin, skipped) : window.lines};
    }
  };

  // A thread's share of some steps through lines that are misaligned alike.
  class Batch {
   public:
    template <class Window>
    AG_DEVICE void read(const Window& window, Lines safe, u32 number, u32 lane) {
      line_ = number % kPeriod + lane / 8 * kPeriod + number / kPeriod * kSteps * kStep;
      offset_ = lane % 8 * kRun;
      const u64 address = reinterpret_cast<u64>(window.address(line_, offset_));
      shift_ = address % 16;
      each([&](int step, int block) {
        const bool wanted = contains(safe, step) && offset_ + block * kBlock < window.length;
        const u64 from = address - shift_ + (step * kStep * window.pitch + block * kBlock) * sizeof(T);
        read_if(wanted, from, &words_[step][block][0]);
        read_if(wanted && shift_, from + 16, &words_[step][block][4]);
      });
    }

    // Past the end of K a stage must hold zeros. What it holds past the last row reaches no stored result.
    template <class Window>
    AG_DEVICE void write(const Window& window, Lines safe, Stage& stage) const {
      const u32 base = shared_address(&stage) + Stage::offset(line_, offset_);
      with_constant<0, 4>(shift_ / 4, [&](int skipped) {
        each([&](int step, int block) {
          const int line = line_ + step * kStep, offset = offset_ + block * kBlock;
          if ((block + 1) * kBlock > Stage::kLength && offset >= Stage::kLength) return;
          const u32 *words = words_[step][block] + skipped,
                    to = base + Stage::plain_offset(step * kStep, block * kBlock);
          Words chunk;
          AG_UNROLL
          for (int i = 0; i < 4; ++i) chunk.set(i, __funnelshift_r(words[i], words[i + 1], 8 * shift_));
          if constexpr (Stage::kAlongK) {
            write_if(contains(safe, step), to, chunk & first_elements(window.length - offset));
          } else {
            write_if(contains(safe, step) | ((line >= window.lines) & (line < Stage::kLines)), to, chunk);
          }
        });
      });
    }

   private:
    template <class Visit>
    AG_DEVICE static void each(Visit visit) {
      AG_UNROLL
      for (int i = 0; i < kSteps * kBlocks; ++i) visit(i / kBlocks, i % kBlocks);
    }

    AG_DEVICE bool contains(Lines lines, int step) const {
      return u32(line_ + step * kStep - lines.first) < u32(lines.end - lines.first);
    }

    int line_, offset_;
    u32 shift_, words_[kSteps][kBlocks][8];
  };

  template <class Window>
  AG_DEVICE static void load(const Window& window, Lines safe, Stage& stage, u32 thread) {
    AG_NO_UNROLL
    for (u32 first = 0; first < kBatches; first += kTogether * kWarps) {
      Batch batches[kTogether];  // any past the last lie outside the stage, and do nothing
      AG_UNROLL
      for (int i = 0; i < kTogether; ++i)
        batches[i].read(window, safe, first + i * kWarps + thread / 32, thread % 32);
      AG_UNROLL
      for (const Batch& batch : batches) batch.write(window, safe, stage);
    }
  }

  // The slab after next, into L2: nothing else hides the latency of main memory.
  template <class Window>
  AG_DEVICE static void prefetch(const Window& window, i64 left, u32 thread) {
    constexpr int kAhead = 2 * (Stage::kAlongK ? Stage::kLength : Stage::kLines);
    AG_UNROLL
    for (u32 i = 0; i < Stage::kLines * kBlocks; i += kThreads) {
      const int line = (i + thread) / kBlocks, offset = (i + thread) % kBlocks * kBlock;
      const bool wanted = Stage::kAlongK ? line < window.lines && offset + kAhead + kBlock <= left
                                         : line + kAhead < left && offset < window.length;
      const T* address = Stage::kAlongK ? window.address(line, offset + kAhead + kBlock - 1)
                                        : window.address(line + kAhead, offset);
      if (wanted) asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
    }
  }

  template <class Window>
  AG_DEVICE static void load_elements(const Window& window, Lines lines, Stage& stage, u32 thread) {
    AG_NO_UNROLL
    for (u32 i = lines.first * Stage::kLength + thread; i < lines.end * Stage::kLength; i += kThreads) {
      const u32 line = i / Stage::kLength, offset = i % Stage::kLength;
      store(stage.at(line, offset), window.template gather<1>(line, offset));
    }
  }

  AG_DEVICE static void read_if(bool wanted, u64 address, u32* words) {
    words[0] = words[1] = words[2] = words[3] = 0;
    asm volatile(
        "{.reg .pred wanted; setp.ne.u32 wanted, %5, 0; @wanted ld.global.v4.u32 {%0, %1, %2, %3}, [%4];}"
        : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
        : "l"(address), "r"(u32(wanted)));
  }

  AG_DEVICE static void write_if(bool wanted, u32 address, const Words& words) {
    asm volatile(
        "{.reg .pred wanted; setp.ne.u32 wanted, %5, 0; @wanted st.shared.v4.u32 [%4], {%0, %1, %2, %3};}" ::
            "r"(words[0]),
        "r"(words[1]), "r"(words[2]), "r"(words[3]), "r"(address), "r"(u32(wanted))
        : "memory");
  }

  AG_DEVICE static Words first_elements(int count) {
    Words mask;
    AG_UNROLL
    for (int i = 0; i < 4; ++i)
      mask.set(i, __funnelshift_lc(~0u, 0, greatest(8 * int(sizeof(T)) * count - 32 * i, 0)));
    return mask;
  }
};

}  // namespace anygemm
