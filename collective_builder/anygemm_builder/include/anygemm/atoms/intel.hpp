// Intel's XMX instruction, dpas, through the extension cl_intel_subgroup_matrix_multiply_accumulate.
#pragma once

#include "builtins.hpp"

// The GPU's compiler finds these by their mangled names. So they must have C++ linkage and exactly OpenCL's
// types, or it leaves the instruction out without a word. A is of 32-bit words with 8 lanes, and 16-bit
// with 16.
#define AG_DECLARE(name, A, B, Sum)                                  \
  SYCL_EXTERNAL anygemm::ClangVector<Sum, 8> intel_sub_group_##name( \
      anygemm::ClangVector<A, 8>, anygemm::ClangVector<B, 8>, anygemm::ClangVector<Sum, 8>);
#define AG_DECLARE_ALL(Word)                                \
  AG_DECLARE(f16_f16_matrix_mad_k16, Word, int, float)      \
  AG_DECLARE(bf16_bf16_matrix_mad_k16, Word, int, float)    \
  AG_DECLARE(i8_i8_matrix_mad_k32, Word, int, int)          \
  AG_DECLARE(i8_u8_matrix_mad_k32, Word, unsigned, int)     \
  AG_DECLARE(u8_i8_matrix_mad_k32, unsigned Word, int, int) \
  AG_DECLARE(u8_u8_matrix_mad_k32, unsigned Word, unsigned, int)
AG_DECLARE_ALL(int)
AG_DECLARE_ALL(short)
#undef AG_DECLARE_ALL
#undef AG_DECLARE

namespace anygemm::intel {

// 8 rows, a column for each lane, and 32 bytes of K.
template <class A, class B>
struct Dpas {
  template <class Word, class Acc>
  AG_DEVICE static Vec<Acc, 8> apply(const Group&, const Vec<Word, 8>& rows, const Vec<u32, 8>& column,
                                     const Vec<Acc, 8>& sums) {
    const auto a = vector_of<If<kSame<A, u8>, Word, Signed<Word>>>(rows);
    const auto b = vector_of<If<kSame<B, u8>, u32, i32>>(column);
    auto c = vector_of<Acc>(sums);
    if constexpr (kSame<A, f16>) {
      c = intel_sub_group_f16_f16_matrix_mad_k16(a, b, c);
    } else if constexpr (kSame<A, bf16>) {
      c = intel_sub_group_bf16_bf16_matrix_mad_k16(a, b, c);
    } else if constexpr (kSame<A, i8> && kSame<B, i8>) {
      c = intel_sub_group_i8_i8_matrix_mad_k32(a, b, c);
    } else if constexpr (kSame<A, i8>) {
      c = intel_sub_group_i8_u8_matrix_mad_k32(a, b, c);
    } else if constexpr (kSame<B, i8>) {
      c = intel_sub_group_u8_i8_matrix_mad_k32(a, b, c);
    } else {
      c = intel_sub_group_u8_u8_matrix_mad_k32(a, b, c);
    }
    return __builtin_bit_cast(Vec<Acc, 8>, c);
  }
};

}  // namespace anygemm::intel
