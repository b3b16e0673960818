// The layout of a tile in shared memory, which TMA, ldmatrix and wgmma all understand.
#pragma once

#include <anygemm/kernel.hpp>

namespace anygemm {

AG_DEVICE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }
AG_DEVICE u32 lane_index() { return threadIdx.x % 32; }
// Through a shuffle, so that the compiler knows that the whole warp agrees.
AG_DEVICE u32 warp_index() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

// The policy for data that should leave L2 before any other.
AG_DEVICE u64 evict_first() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

// kLines lines of kLength elements, cut into blocks up to kWidest bytes wide. In a block, each line's 16-byte
// chunks are permuted by the line's number, so that eight lines of one column fall in different banks.
template <class T, int kLines_, int kLength_, int kWidest = 128>
struct alignas(1024) SwizzledTile {
  using Element = T;
  static constexpr int kLines = kLines_, kLength = kLength_, kLineBytes = kLength * sizeof(T);
  static constexpr int kSwizzle = least(kWidest, kLineBytes & -kLineBytes);
  static constexpr int kBlockLength = kSwizzle / sizeof(T), kBlockBytes = kLines * kSwizzle;

  char bytes[kLines * kLineBytes];

  // Where an element would be without the permutation. Hardware that swizzles wants this.
  AG_DEVICE static constexpr u32 plain_offset(u32 line, u32 along) {
    return along / kBlockLength * kBlockBytes + line * kSwizzle + along % kBlockLength * u32(sizeof(T));
  }

  AG_DEVICE static constexpr u32 offset(u32 line, u32 along) {
    const u32 chunk_flips = (line * kSwizzle >> 3) & (kSwizzle - 16);
    return along / kBlockLength * kBlockBytes + line * kSwizzle +
           (along % kBlockLength * u32(sizeof(T)) ^ chunk_flips);
  }

  AG_DEVICE T* at(u32 line, u32 along) { return reinterpret_cast<T*>(bytes + offset(line, along)); }
};

// One stage of an operand: kRows rows by a slab of K, with lines that run as they do in global memory.
template <class T, int kRows, int kDepth, bool kAlongK_, int kWidest = 128>
struct OperandTile : SwizzledTile<T, kAlongK_ ? kRows : kDepth, kAlongK_ ? kDepth : kRows, kWidest> {
  static constexpr bool kAlongK = kAlongK_;
};

// The other kind of stage; see code_stage.hpp.
template <class Stage>
constexpr bool kHoldsCodes = requires { requires Stage::kHoldsCodes; };

}  // namespace anygemm
