// The atom for precision="tf32x3": three tf32 products, of each number's leading bits and of what they leave
// over. A is split in registers. B is split in its stage.
#pragma once

#include "../sm80/mma.hpp"
#include "wgmma.hpp"

namespace anygemm::sm90 {

// The loader fills only the first tile. wgmma ignores the last 13 bits, so that serves as the high part.
template <class Tile>
struct SplitStage : Tile {
  Tile low;
};

template <class Config, class Wgmma>
struct SplitAtom {
  static constexpr int kCount = Config::kTileN / 2, kSteps = Config::kTileK / 8;
  static constexpr bool kOverlapsSlabs = true;

  f32 acc[1][kCount] = {};

  // This runs while earlier slabs are being multiplied. A barrier must follow it.
  template <int kThreads, class Stage>
  AG_DEVICE static void prepare(Stage& b, u32 thread) {
    constexpr int kRuns = sizeof(b.bytes) / 16, kTogether = least(4, ceil_div(kRuns, kThreads));
    u32 *const high = reinterpret_cast<u32*>(b.bytes), *const low = reinterpret_cast<u32*>(b.low.bytes);
    AG_NO_UNROLL
    for (u32 first = thread; first < kRuns; first += kTogether * kThreads) {
      FourWords loaded[kTogether];
      AG_UNROLL
      for (int i = 0; i < kTogether; ++i)
        loaded[i] = load<4, 4>(high + 4 * least<u32>(first + i * kThreads, kRuns - 1));
      AG_UNROLL
      for (int i = 0; i < kTogether; ++i) {
        const u32 run = first + i * kThreads;
        if (run < kRuns) split(loaded[i], high + 4 * run, low + 4 * run);
      }
    }
    fence_async_proxy();
  }

  template <class StageA, class StageB>
  AG_DEVICE void multiply(const StageA& a, const StageB& b, u32 row, bool) {
    sm80::Fragment<f32, false> whole[kSteps];
    AG_UNROLL
    for (int step = 0; step < kSteps; ++step) whole[step].load(a, row + threadIdx.x / 32 % 4 * 16, step);
    finish();
    u32 high[kSteps][4], low[kSteps][4];
    AG_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      AG_UNROLL
      for (int i = 0; i < 4; ++i) sm80::split_tf32(whole[step].words[i], high[step][i], low[step][i]);
      pin(high[step]);
      pin(low[step]);
    }
    wgmma_fence();
    AG_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      Wgmma::issue(partial_, low[step], describe(b, 0, 8 * step), step > 0);
      Wgmma::issue(partial_, high[step], describe(b.low, 0, 8 * step), true);
    }
    AG_UNROLL
    for (int step = 0; step < kSteps; ++step)
      Wgmma::issue(partial_, high[step], describe(b, 0, 8 * step), true);
    wgmma_commit();
  }

  // The matrix units truncate as they add, so the running sum is kept outside them.
  AG_DEVICE void finish() {
    wgmma_wait<0>();
    pin(partial_);
    AG_UNROLL
    for (int i = 0; i < kCount; ++i) acc[0][i] += partial_[i];
    pin(acc[0]);
  }

 private:
  AG_DEVICE static void split(const FourWords& whole, u32* high, u32* low) {
    FourWords highs, lows;
    bool has_changed = false;
    AG_UNROLL
    for (int i = 0; i < 4; ++i) {
      sm80::split_tf32(whole[i], highs.lanes[i], lows.lanes[i]);
      has_changed |= highs[i] != whole[i];
    }
    store<4>(low, lows);
    if (has_changed) store<4>(high, highs);
  }

  f32 partial_[kCount] = {};
};

}  // namespace anygemm::sm90
