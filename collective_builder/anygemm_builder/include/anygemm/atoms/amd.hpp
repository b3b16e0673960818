// AMD's matrix instructions: MFMA on CDNA, and WMMA on RDNA.
//
// Each is defined only for the chips that have it, as the compiler may abort on another chip's builtin.
#pragma once

#include "builtins.hpp"

namespace anygemm::amd {

#if defined(__GFX9__)
// 16 x 16 sums. The builtins' last arguments would make lanes share their operands.
template <class T, class>
struct Mfma {
  template <class Words, class Sums>
  AG_DEVICE static Sums apply(const Group&, const Words& a, const Words& b, const Sums& sums) {
    return __builtin_bit_cast(Sums, issue(a, b, vector_of<typename Sums::Element>(sums)));
  }

 private:
  template <class Words, class Sums>
  AG_DEVICE static Sums issue(const Words& a, const Words& b, Sums c) {
    if constexpr (kSame<T, f16>) {
      return __builtin_amdgcn_mfma_f32_16x16x16f16(vector_of<_Float16>(a), vector_of<_Float16>(b), c, 0, 0,
                                                   0);
    } else if constexpr (kSame<T, bf16>) {
      return __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(vector_of<i16>(a), vector_of<i16>(b), c, 0, 0, 0);
    } else if constexpr (kSame<T, f32>) {
      return __builtin_amdgcn_mfma_f32_16x16x4f32(bit_cast<f32>(a)[0], bit_cast<f32>(b)[0], c, 0, 0, 0);
    } else if constexpr (kSame<T, f64>) {
      return __builtin_amdgcn_mfma_f64_16x16x4f64(a[0], b[0], c, 0, 0, 0);
    } else {
#if defined(__gfx90a__)
      return __builtin_amdgcn_mfma_i32_16x16x16i8(__builtin_bit_cast(i32, a), __builtin_bit_cast(i32, b), c,
                                                  0, 0, 0);
#else
      return __builtin_amdgcn_mfma_i32_16x16x32_i8(__builtin_bit_cast(i64, a), __builtin_bit_cast(i64, b), c,
                                                   0, 0, 0);
#endif
    }
  }
};
#elif defined(__GFX11__) || defined(__GFX12__)
#if defined(__GFX11__)
#define AG_WMMA(types) __builtin_amdgcn_wmma_##types##_w32
#else
#define AG_WMMA(types) __builtin_amdgcn_wmma_##types##_w32_gfx12
#endif

// 16 x 16 x 16, in waves of 32 lanes.
template <class A, class B>
struct Wmma {
  template <class Words, class Sums>
  AG_DEVICE static Sums apply(const Group&, const Words& a, const Words& b, const Sums& sums) {
    auto c = vector_of<typename Sums::Element>(sums);
    if constexpr (kSame<A, f16>) {
      c = AG_WMMA(f32_16x16x16_f16)(vector_of<_Float16>(a), vector_of<_Float16>(b), c);
    } else if constexpr (kSame<A, bf16>) {
      c = AG_WMMA(f32_16x16x16_bf16)(vector_of<i16>(a), vector_of<i16>(b), c);
    } else {
      constexpr bool kSaturates = false;
      c = AG_WMMA(i32_16x16x16_iu8)(kIsSigned<A>, vector_of<i32>(a), kIsSigned<B>, vector_of<i32>(b), c,
                                    kSaturates);
    }
    return __builtin_bit_cast(Sums, c);
  }
};
#undef AG_WMMA
#endif

}  // namespace anygemm::amd
