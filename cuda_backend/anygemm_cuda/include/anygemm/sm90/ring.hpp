// The ring of stages between a producer and its consumers. It knows nothing of what fills them.
#pragma once

#include "ptx.hpp"

namespace anygemm::sm90 {

// Each thread has its own cursor. A stage may be multicast to the whole cluster, so it is free only when the
// consumers of every block have released it.
template <int kStages, int kClusterSize>
class Ring {
 public:
  struct Barriers {
    u64 full[kStages], free[kStages];
  };

  AG_DEVICE explicit Ring(Barriers& barriers) : base_(shared_address(&barriers)) {}

  AG_DEVICE void init(u32 producer_arrivals, u32 consumer_warps) const {
    AG_UNROLL
    for (u32 stage = 0; stage < kStages; ++stage) {
      init_barrier(full(stage), producer_arrivals);
      init_barrier(free(stage), consumer_warps * kClusterSize);
    }
    if constexpr (kClusterSize > 1) publish_barriers();
  }

  AG_DEVICE u32 stage() const { return stage_; }
  AG_DEVICE u32 full_barrier() const { return full(stage_); }

  // On the first lap this names the phase before the first, which counts as over.
  AG_DEVICE void await_free() const { wait_barrier(free(stage_), lap_ ^ 1); }
  AG_DEVICE void await_full() const { wait_barrier(full(stage_), lap_); }

  // The same for one more barrier that the caller keeps for each stage.
  AG_DEVICE void await_own(const u64 (&barriers)[kStages]) const {
    wait_barrier(shared_address(barriers + stage_), lap_);
  }

  AG_DEVICE void warp_release(u32 stage) const {
    if constexpr (kClusterSize == 1) {
      if (lane_index() == 0) arrive(free(stage));
    } else {
      if (lane_index() < kClusterSize) arrive_at_member(free(stage), lane_index());
    }
  }

  AG_DEVICE void advance() {
    if (++stage_ == kStages) stage_ = 0, lap_ ^= 1;
  }

  AG_DEVICE void skip(u32 count) {
    lap_ ^= (stage_ + count) / kStages % 2;
    stage_ = (stage_ + count) % kStages;
  }

 private:
  AG_DEVICE u32 full(u32 stage) const { return base_ + 8 * stage; }
  AG_DEVICE u32 free(u32 stage) const { return base_ + 8 * (kStages + stage); }

  u32 base_, stage_ = 0, lap_ = 0;
};

}  // namespace anygemm::sm90
