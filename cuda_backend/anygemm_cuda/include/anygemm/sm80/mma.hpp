// mma.sync atoms, and the fragments that feed them.
//
// Every instruction used here multiplies 16 x 8 words by 8 x 8, where a word is 32 bits of packed elements or
// one double. So a fragment is four words for either operand: of 16 rows and one step of K, lane l holds rows
// l / 4 and l / 4 + 8, at words l % 4 and l % 4 + 4. A's are ordered rows first; B's are K first, as two 8 x
// 8 halves.
#pragma once

#include <anygemm/atoms/nvidia.hpp>

#include "../cuda/shared_tile.hpp"

namespace anygemm::sm80 {

template <class T, bool kIsB>
struct Fragment {
  using Word = If<kSame<T, f64>, f64, u32>;
  static constexpr int kPerWord = sizeof(Word) / sizeof(T), kStepK = 8 * kPerWord;

  Word words[4];

  // `row` is a multiple of 16.
  template <class Stage>
  AG_DEVICE void load(const Stage& stage, u32 row, int step) {
    // For ldmatrix, each eight lanes give the lines of one word's 8 x 8 matrix.
    const u32 lane = lane_index(), rows = row_half(lane / 8) * 8, k = k_half(lane / 8) * kStepK / 2;
    if constexpr (kHoldsCodes<Stage>) {
      u32 expanded[1][4];
      stage.expand(row, step, expanded);
      AG_UNROLL
      for (int i = 0; i < 4; ++i) words[i] = expanded[0][row_half(i) + 2 * k_half(i)];
    } else if constexpr (Stage::kAlongK && sizeof(Word) == 4) {
      const u32 offset = Stage::offset(rows + lane % 8, step * kStepK + k) + Stage::plain_offset(row, 0);
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                   : "r"(shared_address(&stage) + offset)
                   : "memory");
    } else if constexpr (sizeof(T) == 2) {
      const u32 offset = Stage::offset(k + lane % 8, row + rows) + Stage::plain_offset(step * kStepK, 0);
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                   : "r"(shared_address(&stage) + offset)
                   : "memory");
    } else {
      AG_UNROLL
      for (int i = 0; i < 4; ++i) words[i] = read_word(stage, row + row_half(i) * 8, word_k(step, k_half(i)));
    }
  }

 private:
  AG_DEVICE static u32 row_half(u32 word) { return kIsB ? word / 2 : word % 2; }
  AG_DEVICE static u32 k_half(u32 word) { return kIsB ? word % 2 : word / 2; }

  // The order of K is free as long as A and B agree. For doubles, this one has no bank conflicts in either
  // layout.
  AG_DEVICE static u32 word_k(int step, int half) {
    const u32 quad = lane_index() % 4;
    if constexpr (kSame<T, f64>) {
      return step / 2 * 16 + quad / 2 * 8 + (quad ^ (step % 2 * 2 + half)) * 2 + quad % 2;
    } else {
      return step * kStepK + (quad + half * 4) * kPerWord;
    }
  }

  template <class Stage>
  AG_DEVICE static Word read_word(const Stage& stage, u32 rows, u32 k) {
    const u32 row = lane_index() / 4;
    Packet<T, kPerWord> packet;
    AG_UNROLL
    for (int i = 0; i < kPerWord; ++i) {
      const u32 offset = Stage::kAlongK ? Stage::offset(row, k + i) + Stage::plain_offset(rows, 0)
                                        : Stage::offset(k + i, rows + row);
      packet.elements[i] = *reinterpret_cast<const T*>(stage.bytes + offset);
    }
    return __builtin_bit_cast(Word, packet);
  }
};

// d (16 x 8) += a times one half of b's 16 rows.
template <class Acc, class A, class B>
AG_DEVICE void mma(Acc* d, const Fragment<A, false>& a, const Fragment<B, true>& b, int half) {
  nvidia::mma_16x8<A, B>(d, a.words, b.words + 2 * half);
}

// An atom prepares each fragment once, then multiplies pairs of them.
struct Mma {
  template <class T, bool kIsB>
  AG_DEVICE static Fragment<T, kIsB> prepare(Fragment<T, kIsB> fragment) {
    if constexpr (kSame<T, f32>) {
      AG_UNROLL
      for (u32& word : fragment.words) word = nvidia::round_to_tf32(word);
    }
    return fragment;
  }

  template <class Acc, class A, class B>
  AG_DEVICE static void multiply(Acc* d, const Fragment<A, false>& a, const Fragment<B, true>& b, int half) {
    mma(d, a, b, half);
  }
};

// Splits an f32 into the part that the matrix units take from `high`, and the rest. An infinity goes into the
// low part, and leaves its sign in the high one: the other operand's low part may be zero, and must not meet
// it.
AG_DEVICE void split_tf32(u32 bits, u32& high, u32& low) {
  const f32 value = __uint_as_float(bits);
  const bool is_infinite = fabsf(value) == __uint_as_float(0x7f800000);
  high = is_infinite ? bits & 0xbf800000 : bits;
  low = nvidia::round_to_tf32(__float_as_uint(value - __uint_as_float(high & ~0x1fffu)));
}

// Close to f32 accuracy from three tf32 products, of each number's leading bits and of what they leave over.
struct SplitTf32Mma {
  template <bool kIsB>
  struct Parts {
    Fragment<f32, kIsB> high, low;
  };

  template <bool kIsB>
  AG_DEVICE static Parts<kIsB> prepare(const Fragment<f32, kIsB>& fragment) {
    Parts<kIsB> parts;
    AG_UNROLL
    for (int i = 0; i < 4; ++i) split_tf32(fragment.words[i], parts.high.words[i], parts.low.words[i]);
    return parts;
  }

  // The matrix units truncate as they add, so the running sum is kept outside them.
  AG_DEVICE static void multiply(f32* d, const Parts<false>& a, const Parts<true>& b, int half) {
    f32 sum[4] = {};
    mma(sum, a.low, b.high, half);
    mma(sum, a.high, b.low, half);
    mma(sum, a.high, b.high, half);
    AG_UNROLL
    for (int i = 0; i < 4; ++i) d[i] += sum[i];
  }
};

}  // namespace anygemm::sm80
