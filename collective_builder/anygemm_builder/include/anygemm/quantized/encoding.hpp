// How codes become weights: (value(code) - zero) * (scale * global scale) + offset, in f32.
#pragma once

#include "../convert.hpp"

namespace anygemm {

enum class e8m0 : u8 {};  // a scale of 2^(byte - 127), or NaN for 255

// kInt4 is stored with 8 added. kTable has 4 bits too.
enum class Code { kInt4, kUint4, kTable, kInt8, kUint8, kE4m3, kE5m2 };

// (words & mask) ^ flips. A platform may have one instruction for it that its compiler does not find.
template <int N>
AG_DEVICE Vec<u32, N> masked_and_flipped(const Vec<u32, N>& words, u32 mask, u32 flips) {
  if constexpr (requires { native_masked_and_flipped(words, mask, flips); }) {
    return native_masked_and_flipped(words, mask, flips);
  } else {
    return (words & mask) ^ flips;
  }
}

// The start of each matrix's bytes.
struct alignas(16) CodeHeader {
  f32 table[16];
  f32 global_scale;
};

// A zero or an offset that the encoding does not have.
enum class Absent : u8 {};

// What N lanes need beside their codes. The scale includes the global one.
template <int N>
struct Factors {
  Vec<f32, N> scale, zero, offset;
};

// The same for a whole block, as it came from memory.
template <class Encoding, int N>
struct StoredFactors {
  Vec<typename Encoding::Scale, N> scale;
  Vec<typename Encoding::Zero, N> zero;
  Vec<typename Encoding::Offset, N> offset;

  AG_DEVICE Factors<N> widened(const CodeHeader* header) const {
    Factors<N> factors{widen(scale), widen(zero), widen(offset)};
    if constexpr (Encoding::kHasGlobalScale) factors.scale = factors.scale * header->global_scale;
    return factors;
  }

 private:
  template <class T>
  AG_DEVICE static Vec<f32, N> widen(const Vec<T, N>& stored) {
    if constexpr (kSame<T, Absent>) {
      return zeros<f32, N>();
    } else if constexpr (kSame<T, e8m0>) {
      // The highest bit of the mantissa turns 0 into the subnormal 2^-127, and infinity into NaN.
      const Vec<u32, N> byte = c_cast<u32>(stored), bits = byte << 23;
      return bit_cast<f32>(select(byte - 1 < 254, bits, bits | 1 << 22));
    } else {
      return convert<f32>(stored);
    }
  }
};

// A row's codes are packed in 32-bit words. The words of kPanel rows take turns in memory.
template <Code kCode_, int kBlock_, class Scale_, class Zero_, class Offset_, bool kHasGlobalScale_,
          bool kReordered_, int kPanel_>
struct Encoding {
  using Scale = Scale_;
  using Zero = Zero_;
  using Offset = Offset_;
  static constexpr Code kCode = kCode_;
  static constexpr int kBlock = kBlock_, kPanel = kPanel_;
  static constexpr int kBits = kCode <= Code::kTable ? 4 : 8, kPerWord = 32 / kBits;
  static constexpr bool kHasGlobalScale = kHasGlobalScale_, kReordered = kReordered_;
  static constexpr bool kHasZero = !kSame<Zero, Absent>, kHasOffset = !kSame<Offset, Absent>;
  static constexpr bool kIsInteger = kCode != Code::kTable && kCode < Code::kE4m3;

  // An integer's value is its code, with kFlip flipped, less kBias.
  static constexpr u32 kFlip = kCode == Code::kInt8 ? 0x80 : 0;
  static constexpr int kBias = kCode == Code::kInt8 ? 128 : kCode == Code::kInt4 ? 8 : 0;

  // Where one of a word's codes is. 4-bit ones are ordered so that one mask gives what an instruction takes:
  // four neighbours as bytes for a CPU, which has panels, and two neighbours as 16-bit halves for a GPU.
  AG_DEVICE static constexpr u32 shift_of(u32 index) {
    if (kBits == 8) return 8 * index;
    return kPanel > 1 ? index % 4 * 8 + index / 4 * 4 : index % 2 * 16 + index / 2 * 4;
  }

  // The values of the codes at `shift`, which should be a constant.
  template <int N>
  AG_DEVICE static Vec<f32, N> values(Vec<u32, N> words, u32 shift, const CodeHeader* header) {
    if constexpr (kIsInteger && kBits == 4 && N == 16 && requires { native_permute(Vec<f32, N>(), words); }) {
      return native_permute(c_cast<f32>(lane_numbers<N>() - kBias), words >> shift);
    } else if constexpr (kIsInteger && kSimd<N> && kBias == 0) {
      return c_cast<f32>(bit_cast<i32>((words >> shift) & ((1 << kBits) - 1)));
    } else if constexpr (kIsInteger && kSimd<N>) {
      if constexpr (kCode == Code::kInt4) words = words ^ 0x88888888;
      return c_cast<f32>(bit_cast<i32>(words << (32 - kBits - shift)) >> (32 - kBits));
    } else if constexpr (kIsInteger) {
      // A GPU converts integers slowly. So the code is left where it is, in the mantissa of a number in which
      // its lowest bit is worth 1.
      if (shift >= 16) words = words >> 16, shift -= 16;
      if (shift + kBits > 23) words = words >> 8, shift -= 8;
      const u32 unit = (127 + 23 - shift) << 23, mask = ((1 << kBits) - 1) << shift;
      return bit_cast<f32>(masked_and_flipped(words, mask, unit | kFlip << shift)) -
             (__builtin_bit_cast(f32, unit) + kBias);
    } else if constexpr (kCode == Code::kTable) {
      return look_up(header->table, words >> shift);
    } else {
      return convert<f32>(c_cast<If<kCode == Code::kE4m3, e4m3, e5m2>>(words >> shift));
    }
  }

  template <int N>
  AG_DEVICE static Vec<f32, N> weights(Vec<f32, N> values, const Factors<N>& factors) {
    if constexpr (kHasZero) values = values - factors.zero;
    return kHasOffset ? multiply_add(values, factors.scale, factors.offset) : values * factors.scale;
  }

 private:
  // Each index is its lane's lowest four bits.
  template <int N>
  AG_DEVICE static Vec<f32, N> look_up(const f32* table, const Vec<u32, N>& indices) {
    constexpr bool kPermutes = requires { native_permute(Vec<f32, N>(), indices); };
    if constexpr (kPermutes && N == 16) {
      return native_permute(load<N>(table), indices);
    } else if constexpr (kPermutes && N == 8) {
      const Mask<N> is_high = bit_cast<i32>(indices << 28) < 0;
      return select(is_high, native_permute(load<N>(table + 8), indices),
                    native_permute(load<N>(table), indices));
    } else {
      Vec<f32, N> found = zeros<f32, N>();
      each_lane(count_to<N>(), [&](int lane) AG_INLINE { found.set(lane, table[indices[lane] & 15]); });
      return found;
    }
  }
};

}  // namespace anygemm
