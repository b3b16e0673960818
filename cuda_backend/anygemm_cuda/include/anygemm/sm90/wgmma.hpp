// Atoms for one warp group. `Wgmma` is the emitted wrapper of the 64-row instruction that the config needs.
#pragma once

#include "ptx.hpp"

namespace anygemm::sm90 {

// How wgmma finds the rows from `row` on, at one step of K, in a stage.
template <class Stage>
AG_DEVICE u64 describe(const Stage& stage, u32 row, u32 k) {
  constexpr u32 kSwizzleCode = Stage::kSwizzle == 128 ? 1 : Stage::kSwizzle == 64 ? 2 : 3;
  constexpr u32 kBetweenBlocks = Stage::kAlongK ? 16 : Stage::kBlockBytes,
                kBetweenEightLines = 8 * Stage::kSwizzle;
  constexpr u32 kHigh = kSwizzleCode << 30 | kBetweenEightLines / 16;
  const u32 offset = Stage::kAlongK ? Stage::plain_offset(row, k) : Stage::plain_offset(k, row);
  const u32 low = (shared_address(&stage) & 0x3ffff) / 16 + offset / 16 + (kBetweenBlocks / 16 << 16);
  return u64(kHigh) << 32 | low;
}

template <class Config, class Wgmma>
struct WgmmaAtom {
  static constexpr int kStrips = Config::kBlockM / 64;
  static constexpr bool kOverlapsSlabs = true;  // `multiply` returns with its slab still being read

  // The first wgmma overwrites them. But if they start undefined, NVRTC 12 serialises every wgmma (C7515).
#if __CUDACC_VER_MAJOR__ < 13
  typename Config::Accumulator acc[kStrips][Config::kTileN / 2] = {};
#else
  typename Config::Accumulator acc[kStrips][Config::kTileN / 2];
#endif

  // Returns once the slab before this one has been read.
  template <class StageA, class StageB>
  AG_DEVICE void multiply(const StageA& a, const StageB& b, u32 row, bool first) {
    wgmma_fence();
    AG_UNROLL
    for (int k = 0; k < Config::kTileK; k += Wgmma::kStepK) {
      AG_UNROLL
      for (int strip = 0; strip < kStrips; ++strip) {
        Wgmma::issue(acc[strip], describe(a, row + 64 * strip, k), describe(b, 0, k), !first || k > 0);
      }
    }
    wgmma_commit();
    wgmma_wait<1>();
  }

  AG_DEVICE void finish() {
    wgmma_wait<0>();
    AG_UNROLL
    for (auto& strip : acc) pin(strip);
  }
};

// The atom for fp8. The matrix units keep only about 14 bits of a sum, so each slab's sum is added to the
// total in real f32.
template <class Config, class Wgmma>
struct PromotingAtom {
  static constexpr int kStrips = Config::kBlockM / 64, kCount = Config::kTileN / 2;
  static constexpr bool kOverlapsSlabs = false;

  f32 acc[kStrips][kCount] = {};

  template <class StageA, class StageB>
  AG_DEVICE void multiply(const StageA& a, const StageB& b, u32 row, bool) {
    AG_UNROLL
    for (int strip = 0; strip < kStrips; ++strip) {
      wgmma_fence();
      AG_UNROLL
      for (int k = 0; k < Config::kTileK; k += Wgmma::kStepK) {
        Wgmma::issue(partial_, describe(a, row + 64 * strip, k), describe(b, 0, k), k > 0);
      }
      wgmma_commit();
      wgmma_wait<0>();
      pin(partial_);
      AG_UNROLL
      for (int i = 0; i < kCount; ++i) acc[strip][i] += partial_[i];
      pin(acc[strip]);
    }
  }

  AG_DEVICE void finish() {}

 private:
  f32 partial_[kCount];
};

}  // namespace anygemm::sm90
