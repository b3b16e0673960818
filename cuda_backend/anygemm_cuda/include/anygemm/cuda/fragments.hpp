// From the accumulator layout of the matrix instructions to patches and spans.
//
// A warp holds strips of 16 rows. Lane l has rows l / 4 and l / 4 + 8, and of every eight columns the two
// from 2 * (l % 4). A patch is kCols columns of a strip, so a lane's share of it is two spans.
#pragma once

#include "shared_tile.hpp"

namespace anygemm {

template <class Tile, int kCols>
struct Patch {
  using Span = anygemm::Span<Tile, kCols / 4, 2, 8>;

  const Tile& tile;
  int row, col;

  AG_DEVICE bool exists() const { return row < tile.rows.count && col < tile.cols.count; }

  AG_DEVICE Span span(int half) const {
    return {tile, int(row + half * 8 + lane_index() / 4), int(col + lane_index() % 4 * 2)};
  }

  template <class Acc>
  AG_DEVICE static Vec<Acc, kCols / 4> values(const Acc* fragments, int half) {
    Vec<Acc, kCols / 4> result;
    AG_UNROLL
    for (int i = 0; i < kCols / 4; ++i) result.set(i, fragments[i / 2 * 4 + half * 2 + i % 2]);
    return result;
  }
};

// Calls visit(index) with a constant, by bisection.
template <int kFirst, int kEnd, class Visit>
AG_DEVICE void with_constant(int index, Visit visit) {
  constexpr int kMiddle = (kFirst + kEnd) / 2;
  if constexpr (kMiddle == kFirst) {
    visit(kFirst);
  } else if (index < kMiddle) {
    with_constant<kFirst, kMiddle>(index, visit);
  } else {
    with_constant<kMiddle, kEnd>(index, visit);
  }
}

// Plain copies in several branches would be merged into one from an array in local memory.
AG_DEVICE void move_register(f32& to, f32 from) { asm volatile("mov.b32 %0, %1;" : "=f"(to) : "f"(from)); }
AG_DEVICE void move_register(i32& to, i32 from) { asm volatile("mov.b32 %0, %1;" : "=r"(to) : "r"(from)); }
AG_DEVICE void move_register(f64& to, f64 from) { asm volatile("mov.b64 %0, %1;" : "=d"(to) : "d"(from)); }
template <class Real>
AG_DEVICE void move_register(Complex<Real>& to, Complex<Real> from) {
  move_register(to.re, from.re);
  move_register(to.im, from.im);
}

// Hands a warp's kStrips strips, kStripPitch rows apart, to the sink. While one patch is sent off, the
// epilogue's inputs for the next are on their way: with the matrix units busy, either takes hundreds of
// cycles.
//
// If patches do not divide a strip, the last overlaps the one before it.
// With Config::kAbreast, the right half of each strip holds the second product of a pair.
template <class Config, int kStripPitch, class Tile, class Sink, class Acc, int kStrips, int kCount>
AG_DEVICE void drain_strips(const Tile& tile, Sink& sink, int row, int col,
                            const Acc (&strips)[kStrips][kCount]) {
  constexpr int kProducts = requires { requires Config::kAbreast; } ? 2 : 1, kOfProduct = kCount / kProducts;
  constexpr int kFragments = Config::kPatchN / 2, kAcross = ceil_div(kOfProduct, kFragments),
                kPatches = kStrips * kAcross;
  const auto first_of = [](int index) {
    const int first = index % kAcross * kFragments;
    return kOfProduct % kFragments ? least(first, kOfProduct - kFragments) : first;
  };
  const auto fragments_of = [&](int index, int product) {
    return &strips[index / kAcross][product * kOfProduct + first_of(index)];
  };
  const auto patch_at = [&](int index) {
    return Patch<Tile, Config::kPatchN>{tile, row + index / kAcross * kStripPitch, col + 2 * first_of(index)};
  };

  // The builder sets this if there are registers for the inputs of two patches.
  constexpr bool kFetchesEarly = requires { requires Config::kFetchesEarly; };
  auto inputs = sink.fetch(patch_at(0));
  const auto hand_on = [&](int index, const Acc* fragments, const Acc* second) {
    const auto patch = patch_at(index);
    if constexpr (kProducts == 2) {
      AG_UNROLL
      for (int half = 0; half < 2; ++half) inputs.halves[half].second = patch.values(second, half);
    }
    auto next = inputs;
    if (kFetchesEarly && index + 1 < kPatches) next = sink.fetch(patch_at(index + 1));
    if (patch.exists()) sink.take(patch, fragments, inputs);
    if (!kFetchesEarly && index + 1 < kPatches) next = sink.fetch(patch_at(index + 1));
    inputs = next;
    if (patch.exists()) sink.send(patch);
  };

  if constexpr (Config::kRollsEpilogue) {
    // A long epilogue is compiled once, so that it stays in the instruction cache, and each patch is moved to
    // it.
    AG_NO_UNROLL
    for (int index = 0; index < kPatches; ++index) {
      Acc fragments[kProducts][kFragments];
      with_constant<0, kPatches>(index, [&](int chosen) {
        AG_UNROLL
        for (int i = 0; i < kProducts * kFragments; ++i)
          move_register(fragments[i / kFragments][i % kFragments],
                        fragments_of(chosen, i / kFragments)[i % kFragments]);
      });
      hand_on(index, fragments[0], fragments[kProducts - 1]);
    }
  } else {
    AG_UNROLL
    for (int index = 0; index < kPatches; ++index)
      hand_on(index, fragments_of(index, 0), fragments_of(index, kProducts - 1));
  }
}

}  // namespace anygemm
