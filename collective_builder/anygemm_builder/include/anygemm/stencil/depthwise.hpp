// The filter of `Lines` for groups of one channel, in plain arithmetic.
#pragma once

#include "lines.hpp"

namespace anygemm::stencil {

// A work-item takes a block of kRows lines, kCols pixels and kLanes channels. It reads and widens each value
// once, for all the block's taps and pixels that want it.
template <class Config>
class Depthwise {
  using Acc = typename Config::Accumulator;
  using T = typename Config::Input;
  static constexpr int kRows = Config::kBlockM, kCols = Config::kBlockWidth, kLanes = Config::kBlockN;
  static constexpr int kTapsX = Config::kTapsX, kTaps = Config::kTapsY * kTapsX;
  static constexpr int kWidth = Config::kOutputWidth;
  static constexpr u32 kDeep = Config::kTileN / kLanes, kAcross = ceil_div(kWidth, kCols);
  static constexpr u32 kBlocks = kDeep * kAcross * (Config::kTileM / kWidth / kRows);

  using Run = Vec<Acc, kLanes>;

 public:
  // The padding puts neighbouring taps in different banks.
  struct Shared {
    alignas(16) Acc weights[kTaps][Config::kTileN + kLanes];
  };

  AG_DEVICE Depthwise(const Group& group, Shared& shared) : item_(group.item()), shared_(shared) {}

  template <class W>
  AG_DEVICE void load(const Filters<W>& w, int first) {
    constexpr u32 kCount = kTaps * Config::kTileN, kRounds = ceil_div<u32>(kCount, Config::kItems);
    constexpr u32 kBatch = ceil_div(kRounds, ceil_div(kRounds, 16u));
    const W* const origin = settled(w.data + i64(first) * w.filter_stride);
    AG_NO_UNROLL
    for (u32 round = 0; round < kRounds; round += kBatch) {
      Vec<W, 1> held[kBatch];
      AG_UNROLL
      for (u32 i = 0; i < kBatch; ++i) {
        const u32 index = item_ + (round + i) * Config::kItems;
        const int filter = least<int>(index / kTaps, w.count - 1 - first), tap = index % kTaps;
        held[i] = anygemm::load<1>(origin + (filter * w.filter_stride + tap * w.tap_stride));
      }
      AG_UNROLL
      for (u32 i = 0; i < kBatch; ++i) {
        const u32 index = item_ + (round + i) * Config::kItems;
        if (index < kCount) store(&shared_.weights[index % kTaps][index / kTaps], promote<Acc>(held[i]));
      }
    }
  }

  template <class Tile, class Outlet>
  AG_DEVICE void apply(const Patch<Config>& patch, const Tile& tile, Outlet outlet) const {
    AG_NO_UNROLL
    for (u32 block = item_; block < kBlocks; block += Config::kItems) {
      const int channel = block % kDeep * kLanes;
      const int pixel = block / kDeep % kAcross * kCols, line = block / kDeep / kAcross * kRows;
      if (line * kWidth >= tile.rows.count) break;
      if (channel >= tile.cols.count) continue;

      Run sums[kRows][kCols];
      AG_UNROLL
      for (int i = 0; i < kRows * kCols; ++i) sums[i / kCols][i % kCols] = zeros<Acc, kLanes>();
      AG_NO_UNROLL
      for (int y = 0; y < Config::kTapsY; y += Config::kUnrolledLines) {
        const int first_line = line * Config::kStrideY + y * Config::kDilationY;
        add(patch.at(first_line, pixel * Config::kStrideX, channel), y * kTapsX, channel, sums);
      }
      const auto put = outlet(line * kWidth + pixel, channel);
      AG_UNROLL
      for (int i = 0; i < kRows * kCols; ++i) {
        const int row = i / kCols, col = i % kCols;
        if (row > 0 && (line + row) * kWidth >= tile.rows.count) break;
        if (col < kWidth % kCols || kWidth % kCols == 0 || pixel + col < kWidth)
          put(row * kWidth + col, sums[row][col]);
      }
    }
  }

 private:
  // Adds kUnrolledLines lines of the filter, going down the lines of the patch that they read.
  AG_DEVICE void add(const T* corner, int first_tap, int channel, Run (&sums)[kRows][kCols]) const {
    constexpr int kReach = (Config::kUnrolledLines - 1) * Config::kDilationY + 1;
    constexpr int kReads = (kCols - 1) * Config::kStrideX + (kTapsX - 1) * Config::kDilationX + 1;
    AG_UNROLL
    for (int line = 0; line < (kRows - 1) * Config::kStrideY + kReach; ++line) {
      Run x[kReads];
      AG_UNROLL
      for (int i = 0; i < kReads; ++i)
        x[i] = read(corner + (line * Patch<Config>::kLinePitch + i * Patch<Config>::kPitch));
      AG_UNROLL
      for (int i = 0; i < kRows * kTapsX; ++i) {
        const int row = i / kTapsX, tap = i % kTapsX, down = line - row * Config::kStrideY;
        if (down < 0 || down >= kReach || down % Config::kDilationY) continue;
        const Acc* const weights = shared_.weights[first_tap + down / Config::kDilationY * kTapsX + tap];
        const Run weight = anygemm::load<kLanes, least(kLanes, 4)>(weights + channel);
        each_lane(count_to<kCols>(), [&](int col) AG_INLINE {
          sums[row][col] =
              multiply_add(x[col * Config::kStrideX + tap * Config::kDilationX], weight, sums[row][col]);
        });
      }
    }
  }

  AG_DEVICE static Run read(const T* address) {
    if constexpr (kSame<T, bf16> && kSame<Acc, f32> && kLanes > 1) {
      // One instruction for each half of a word, where a compiler would first take the halves apart.
      const auto words = anygemm::load<kLanes / 2, kLanes / 2>(reinterpret_cast<const u32*>(address));
      Vec<u32, kLanes> bits;
      each_lane(count_to<kLanes>(), [&](int i) AG_INLINE {
        bits.set(i, i % 2 ? words[i / 2] & 0xffff0000 : words[i / 2] << 16);
      });
      return bit_cast<f32>(bits);
    } else {
      return promote<Acc>(anygemm::load<kLanes, kLanes>(address));
    }
  }

  u32 item_;
  Shared& shared_;
};

}  // namespace anygemm::stencil
