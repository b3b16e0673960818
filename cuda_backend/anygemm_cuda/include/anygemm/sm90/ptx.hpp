// Hopper's instructions, one small wrapper each. Addresses of type u32 are in shared memory.
#pragma once

#include "../cuda/shared_tile.hpp"

namespace anygemm::sm90 {

struct alignas(128) TensorMap {
  char opaque[128];
};

// A map's elements have at most 8 bytes, so it counts a complex128 as two.
template <class T>
constexpr int kMapElements = sizeof(T) == 16 ? 2 : 1;

AG_DEVICE void init_barrier(u32 barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

AG_DEVICE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// Returns once the barrier's phase of this parity is over.
AG_DEVICE void wait_barrier(u32 barrier, u32 parity) {
  asm volatile(
      "{.reg .pred over;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1;\n"
      "@!over bra again;}" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

AG_DEVICE void arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// At the barrier with this address in another block of the cluster.
AG_DEVICE void arrive_at_member(u32 barrier, u32 member) {
  asm volatile(
      "{.reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;\n"
      "mbarrier.arrive.shared::cluster.b64 _, [remote];}" ::"r"(barrier),
      "r"(member)
      : "memory");
}

AG_DEVICE void arrive_expecting(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

AG_DEVICE void sync_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::: "memory");
}

AG_DEVICE u32 cluster_member() {
  u32 rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// True in one lane of the warp. The compiler then keeps that lane's operands in uniform registers.
AG_DEVICE bool elect_one() {
  u32 elected;
  asm volatile("{.reg .pred one; elect.sync _|one, 0xffffffff; selp.u32 %0, 1, 0, one;}" : "=r"(elected));
  return elected;
}

AG_DEVICE void named_barrier_wait(u32 name, u32 threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}
AG_DEVICE void named_barrier_arrive(u32 name, u32 threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

template <int kCount>
AG_DEVICE void warp_group_shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}
template <int kCount>
AG_DEVICE void warp_group_grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

// Orders ordinary accesses to shared memory before those of TMA and wgmma.
AG_DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

AG_DEVICE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

using FourWords = Vec<u32, 4>;

// Each word is a lane's share of an 8 x 8 matrix of 16-bit elements; each eight lanes give the lines of one.
AG_DEVICE void store_four_matrices(u32 to, const FourWords& words) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(words[0]),
               "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

// The same, but each line gets a column of its matrix.
AG_DEVICE void store_four_matrices_turned(u32 to, const FourWords& words) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(to),
               "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

// A copy that is not `streamed` takes no hint at all: an explicit evict_normal measures up to 20% slower.
#define AG_TMA(streamed, instruction, operands, hint, ...)                                               \
  if (streamed) {                                                                                        \
    asm volatile(instruction ".L2::cache_hint " operands ", " hint ";" ::__VA_ARGS__, "l"(evict_first()) \
                 : "memory");                                                                            \
  } else {                                                                                               \
    asm volatile(instruction " " operands ";" ::__VA_ARGS__ : "memory");                                 \
  }

AG_DEVICE void tma_load(u32 to, const TensorMap& map, int along, int line, int matrix, bool streamed,
                        u32 barrier) {
  AG_TMA(streamed, "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes",
         "[%0], [%1, {%2, %3, %4}], [%5]", "%6", "r"(to), "l"(&map), "r"(along), "r"(line), "r"(matrix),
         "r"(barrier));
}

// To the same address, and the same barrier, in every block that `members` has a bit for.
AG_DEVICE void tma_multicast(u32 to, const TensorMap& map, int along, int line, int matrix, bool streamed,
                             u32 barrier, u16 members) {
  AG_TMA(streamed,
         "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster",
         "[%0], [%1, {%2, %3, %4}], [%5], %6", "%7", "r"(to), "l"(&map), "r"(along), "r"(line), "r"(matrix),
         "r"(barrier), "h"(members));
}

AG_DEVICE void tma_store(const TensorMap& map, int along, int line, int matrix, bool streamed, u32 from) {
  AG_TMA(streamed, "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group", "[%0, {%1, %2, %3}], [%4]", "%5",
         "l"(&map), "r"(along), "r"(line), "r"(matrix), "r"(from));
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}
#undef AG_TMA

// Adjacent bytes, with no tensor map. The addresses and the size are multiples of 16.
AG_DEVICE void bulk_load(u32 to, const void* from, u32 bytes, u32 barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
      "l"(from), "r"(bytes), "r"(barrier)
      : "memory");
}

// Until all but this thread's last kPending stores have read their source.
template <int kPending>
AG_DEVICE void wait_tma_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

AG_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
AG_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int kPending>
AG_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// wgmma writes its registers behind the compiler's back. This stops their uses from moving across a wait.
template <class Acc, int N>
AG_DEVICE void pin(Acc (&registers)[N]) {
  AG_UNROLL
  for (Acc& value : registers) {
    if constexpr (kSame<Acc, f32>) {
      asm volatile("" : "+f"(value)::"memory");
    } else {
      asm volatile("" : "+r"(value)::"memory");
    }
  }
}

}  // namespace anygemm::sm90
