// The filter of `Lines` for groups of a few channels, on a matrix instruction.
#pragma once

#include "../universal/matrix_atom.hpp"
#include "lines.hpp"

namespace anygemm::stencil {

// A sub-group keeps up to kM filters of one group in its registers, as the instruction's A. B is kN pixels of
// a line, and K counts the taps along one line of the filter and, within each, the channels. So each B serves
// every line of the result that reads it.
//
// An instruction never holds two groups, since a zero weight would carry one group's NaNs into the other.
// `Layouts` says which lane holds which element of A, B and the sums, as in the instruction's record.
template <class Config, class Layouts, class Instruction>
class Groups {
  using Acc = typename Config::Accumulator;
  using T = typename Config::Input;
  using A = typename Layouts::A;
  using B = typename Layouts::B;
  using Sums = typename Layouts::Sums;
  static constexpr int kM = Layouts::kM, kN = Layouts::kN, kK = Layouts::kK, kLanes = A::Lanes::kCount;
  static constexpr int kChannels = Config::kChannels, kFilters = Config::kFilters;
  static constexpr int kTapsY = Config::kTapsY, kDepth = Config::kTapsX * kChannels;
  static constexpr int kSteps = ceil_div(kDepth, kK), kParts = ceil_div(kFilters, kM);
  static constexpr int kRows = Config::kBlockM, kWidth = Config::kOutputWidth;
  static constexpr int kWordsOfB = B::Elements::kCount / 2, kSums = Sums::Elements::kCount;

  // A word of A is two neighbours along K, if the lane has those.
  static constexpr int kPacking = A::Elements::col(1) == 1 ? 2 : 1,
                       kWordsOfA = A::Elements::kCount / kPacking;
  using WordOfA = If<kPacking == 2, u32, u16>;

 public:
  using Shared = Nothing;

  AG_DEVICE Groups(const Group& group, Shared&) : group_(group) {}

  AG_DEVICE void load(const Filters<T>& w, int first) {
    const T* const origin = settled(w.data + i64(first) * w.filter_stride);
    const int existing = least(kFilters - part() * kM, w.count - first - first_filter());
    AG_UNROLL
    for (int i = 0; i < kSteps * kWordsOfA; ++i) {
      const int step = i / kWordsOfA, word = i % kWordsOfA;
      const int own_row = A::Elements::row(word * kPacking), row = own_row + A::Lanes::row(lane());
      const int own_k = step * kK + A::Elements::col(word * kPacking), k = own_k + A::Lanes::col(lane());
      // The first two tests are settled when the kernel is compiled.
      const bool exists = own_row < kFilters && own_k < kDepth && row < existing && k < kDepth;
      const int offset = (first_filter() + row) * w.filter_stride + u32(k) / kChannels * w.tap_stride +
                         u32(k) % kChannels * w.channel_stride;
      each_lane(count_to<kTapsY>(), [&](int y) AG_INLINE {
        const T* const address = origin + (offset + y * Config::kTapsX * w.tap_stride);
        // A zero that the compiler knows of would be moved into place again for every instruction.
        const u32 value = exists ? read_weights(address, w.channel_stride) : 0;
        weights_[y][step].set(word, own_row < kFilters && own_k < kDepth ? value : universal::afresh(value));
      });
    }
  }

  // Every sub-group issues the same instructions, even if its group is past the last.
  template <class Tile, class Outlet>
  AG_DEVICE void apply(const Patch<Config>& patch, const Tile& tile, Outlet outlet) const {
    constexpr int kAcross = ceil_div(kWidth, kN), kDown = Config::kTileM / kWidth / kRows;
    AG_NO_UNROLL
    for (int line = 0; line < kDown * kRows && line * kWidth < tile.rows.count; line += kRows) {
      AG_NO_UNROLL
      for (int first = 0; first < kAcross * kN; first += kN) {
        Vec<Acc, kSums> sums[kRows];
        multiply(patch.at(line * Config::kStrideY, first * Config::kStrideX, own_group() * kChannels), sums);
        AG_UNROLL
        for (int i = 0; i < kSums; ++i) {
          const int filter = Sums::Elements::row(i) + Sums::Lanes::row(lane());
          const int pixel = first + Sums::Elements::col(i) + Sums::Lanes::col(lane());
          if (Sums::Elements::row(i) >= kFilters || part() * kM + filter >= kFilters) continue;
          if (kWidth % kN && pixel >= kWidth) continue;
          const auto put = outlet(line * kWidth + pixel, first_filter() + filter);
          each_lane(count_to<kRows>(),
                    [&](int row) AG_INLINE { put(row * kWidth, Vec<Acc, 1>(sums[row][i])); });
        }
      }
    }
  }

 private:
  AG_DEVICE u32 lane() const { return group_.item() % kLanes; }
  AG_DEVICE int own_group() const { return group_.item() / kLanes / kParts; }
  AG_DEVICE int part() const { return group_.item() / kLanes % kParts; }
  AG_DEVICE int first_filter() const { return own_group() * kFilters + part() * kM; }

  AG_DEVICE static WordOfA read_weights(const T* address, int step) {
    if constexpr (kPacking == 1 || Config::kPairedWeights) {
      return *reinterpret_cast<const WordOfA*>(address);
    } else {
      return u32(anygemm::load<1>(address)[0]) | u32(anygemm::load<1>(address + step)[0]) << 16;
    }
  }

  // Past the end of K, B is zero too: whatever lay there might be an infinity.
  AG_DEVICE Vec<u32, kWordsOfB> read_pixels(const T* start, int step) const {
    Vec<u32, kWordsOfB> words;
    each_lane(count_to<kWordsOfB>(), [&](int word) AG_INLINE {
      const u32 own_k = step * kK + B::Elements::col(2 * word), k = own_k + B::Lanes::col(lane());
      const int pixel = B::Lanes::row(lane()) * Config::kStrideX + k / kChannels * Config::kDilationX;
      const T* const address = start + (pixel * Patch<Config>::kPitch + int(k % kChannels));
      words.set(word, own_k < kDepth && k < kDepth ? *reinterpret_cast<const u32*>(address) : 0);
    });
    return words;
  }

  AG_DEVICE void multiply(const T* corner, Vec<Acc, kSums> (&sums)[kRows]) const {
    constexpr int kReach = (kTapsY - 1) * Config::kDilationY + 1;
    AG_UNROLL
    for (auto& each : sums) each = zeros<Acc, kSums>();
    AG_UNROLL_INSTRUCTIONS
    for (int i = 0; i < ((kRows - 1) * Config::kStrideY + kReach) * kSteps; ++i) {
      const int line = i / kSteps, step = i % kSteps;
      const auto pixels = read_pixels(corner + line * Patch<Config>::kLinePitch, step);
      AG_UNROLL_INSTRUCTIONS
      for (int y = 0; y < kTapsY; ++y) {
        const int down = line - y * Config::kDilationY, row = down / Config::kStrideY;
        if (down >= 0 && down % Config::kStrideY == 0 && row < kRows)
          sums[row] = Instruction::apply(group_, weights_[y][step], pixels, sums[row]);
      }
    }
  }

  const Group& group_;
  Vec<WordOfA, kWordsOfA> weights_[kTapsY][kSteps];
};

}  // namespace anygemm::stencil
