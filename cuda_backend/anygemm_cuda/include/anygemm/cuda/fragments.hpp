// From the accumulator layout of the matrix instructions to spans.
//
// A warp holds 16 rows. Lane l has rows l / 4 and l / 4 + 8, and of every eight columns the two from 2 * (l % 4).
#pragma once

#include "shared_tile.hpp"

namespace anygemm {

// Calls visit(span, values) for this lane's two rows of the 16 x kCols patch that starts at (row, col).
template <int kCols, class Tile, class Acc, class Visit>
AG_DEVICE void for_each_span(const Tile& tile, int row, int col, const Acc* fragments, Visit visit) {
  constexpr int kLanes = kCols / 4;
  AG_UNROLL
  for (int half = 0; half < 2; ++half) {
    Vec<Acc, kLanes> values;
    AG_UNROLL
    for (int i = 0; i < kLanes; ++i) values.set(i, fragments[i / 2 * 4 + half * 2 + i % 2]);
    visit(Span<Tile, kLanes, 2, 8>{tile, int(row + half * 8 + lane_index() / 4), int(col + lane_index() % 4 * 2)}, values);
  }
}

// Calls visit(patch) with a constant, by bisection.
template <int kFirst, int kEnd, class Visit>
AG_DEVICE void pick_patch(int patch, Visit visit) {
  constexpr int kMiddle = (kFirst + kEnd) / 2;
  if constexpr (kMiddle == kFirst) {
    visit(kFirst);
  } else if (patch < kMiddle) {
    pick_patch<kFirst, kMiddle>(patch, visit);
  } else {
    pick_patch<kMiddle, kEnd>(patch, visit);
  }
}

// Plain copies in several branches would be merged into one from an array in local memory.
AG_DEVICE void move_register(f32& to, f32 from) { asm volatile("mov.b32 %0, %1;" : "=f"(to) : "f"(from)); }
AG_DEVICE void move_register(i32& to, i32 from) { asm volatile("mov.b32 %0, %1;" : "=r"(to) : "r"(from)); }
AG_DEVICE void move_register(f64& to, f64 from) { asm volatile("mov.b64 %0, %1;" : "=d"(to) : "d"(from)); }

// Hands a warp's kStrips strips of 16 rows, kStripPitch rows apart, to the sink in patches.
template <class Config, int kStripPitch, class Tile, class Sink, class Acc, int kStrips, int kCount>
AG_DEVICE void drain_strips(const Tile& tile, Sink& sink, int row, int col, const Acc (&strips)[kStrips][kCount]) {
  constexpr int kFragments = Config::kPatchN / 2, kAcross = kCount / kFragments, kPatches = kStrips * kAcross;
  const auto fragments_of = [&](int patch) { return &strips[patch / kAcross][patch % kAcross * kFragments]; };
  const auto hand_on = [&](int patch, const Acc* fragments) {
    const int top = row + patch / kAcross * kStripPitch, left = col + patch % kAcross * Config::kPatchN;
    if (top < tile.rows.count && left < tile.cols.count) sink.take_patch(tile, top, left, fragments);
  };

  if constexpr (Config::kRollsEpilogue) {
    // A long epilogue is compiled once, so that it stays in the instruction cache, and each patch is moved to it.
    AG_NO_UNROLL
    for (int patch = 0; patch < kPatches; ++patch) {
      Acc fragments[kFragments];
      pick_patch<0, kPatches>(patch, [&](int chosen) {
        AG_UNROLL
        for (int i = 0; i < kFragments; ++i) move_register(fragments[i], fragments_of(chosen)[i]);
      });
      hand_on(patch, fragments);
    }
  } else {
    AG_UNROLL
    for (int patch = 0; patch < kPatches; ++patch) hand_on(patch, fragments_of(patch));
  }
}

}  // namespace anygemm
