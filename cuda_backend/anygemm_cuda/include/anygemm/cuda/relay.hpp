// How a warp hands its sums to the same warp of a later block, under StreamScheduler. A block waits only for
// one with a lower number, which has started no later than itself.
#pragma once

#include "shared_tile.hpp"

namespace anygemm {

// The place where a warp leaves its sums. Each warp of each block has one in the workspace.
template <class Sum, int kStrips, int kCount>
class Relay {
  static constexpr int kRun = 16 / sizeof(Sum), kRuns = kCount / kRun;
  // Nobody clears the workspace, which would take a launch. So the flag is raised to a pattern that data
  // does not hold by chance (each half is a NaN), and is lowered again by the warp that takes the sums.
  static constexpr u64 kReady = 0x7fb3c96dffa51e87;

  struct alignas(16) Run {
    Sum sums[kRun];
  };

 public:
  AG_DEVICE void give(const Sum (&strips)[kStrips][kCount]) {
    AG_UNROLL
    for (int i = 0; i < kStrips * kRuns; ++i) {
      Run run;
      AG_UNROLL
      for (int j = 0; j < kRun; ++j) run.sums[j] = strips[i / kRuns][i % kRuns * kRun + j];
      runs_[i][lane_index()] = run;
    }
    __syncwarp();
    if (lane_index() == 0)
      asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(&flag_), "l"(kReady) : "memory");
  }

  AG_DEVICE void take(Sum (&strips)[kStrips][kCount]) {
    for (u64 flag = 0; flag != kReady;)
      asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(flag) : "l"(&flag_) : "memory");
    AG_UNROLL
    for (int i = 0; i < kStrips * kRuns; ++i) {
      const Run run = runs_[i][lane_index()];
      AG_UNROLL
      for (int j = 0; j < kRun; ++j) strips[i / kRuns][i % kRuns * kRun + j] = run.sums[j];
    }
    __syncwarp();
    if (lane_index() == 0) flag_ = 0;
  }

 private:
  Run runs_[kStrips * kRuns][32];
  alignas(128) u64 flag_;
};

// The relay at this index, for sums of this shape.
template <class Sum, int kStrips, int kCount>
AG_DEVICE auto& relay_for(const Sum (&)[kStrips][kCount], char* relays, u32 index) {
  return reinterpret_cast<Relay<Sum, kStrips, kCount>*>(relays)[index];
}

}  // namespace anygemm
