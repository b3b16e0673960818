// A stage that holds a quantised operand's codes and factors as they are. Each lane expands its own share of
// a fragment, so the weights never pass through shared memory. Both CUDA mainloops use it.
#pragma once

#include <anygemm/quantized/tensor.hpp>

#include "async_loaders.hpp"

namespace anygemm {

// Arithmetic on pairs of 16-bit floats in a word. Before SM90, bf16 has only the fused instruction.
template <class T>
AG_DEVICE u32 subtract_pairs(u32 a, u32 b) {
  if constexpr (kSame<T, f16>) {
    asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else {
    asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(a) : "r"(b), "r"(0xbf80bf80));
  }
  return a;
}

template <class T>
AG_DEVICE u32 multiply_pairs(u32 a, u32 b) {
  if constexpr (kSame<T, f16>) {
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(0x80008000));
  }
  return a;
}

// T is the 16-bit type that is multiplied. The factors change at most every kUnit values of K.
template <class Encoding_, class T, int kRows, int kDepth, int kUnit>
struct alignas(1024) CodeStage {
  using Encoding = Encoding_;
  using Element = T;
  using Codes = SwizzledTile<u8, kRows, kDepth * Encoding::kBits / 8>;
  static constexpr bool kAlongK = true, kHoldsCodes = true;
  static constexpr bool kHasHeader = Encoding::kHasGlobalScale || Encoding::kCode == Code::kTable;
  static constexpr int kUnits = kDepth / kUnit, kUnitDepth = kUnit;

  template <class Factor>
  using Plane =
      Packet<Factor, 16 / sizeof(Factor)>[kSame<Factor, Absent> ? 1 : kUnits * kRows * sizeof(Factor) / 16];

  // The codes are not a member, which would round their size up to 1024 bytes.
  char code_bytes[kRows * Codes::kLineBytes];
  CodeHeader header;
  Plane<typename Encoding::Scale> scales;
  Plane<typename Encoding::Zero> zeros;
  Plane<typename Encoding::Offset> offsets;

  // A warp's fragments for kSteps steps of 16 along K, from `first_step` on, which is a multiple of kSteps.
  // The words are in the order of mma.sync's A; see sm80/mma.hpp. `row` is a multiple of 16.
  template <int kSteps>
  AG_DEVICE void expand(u32 row, int first_step, u32 (&words)[kSteps][4]) const {
    constexpr int kTogether = least(least(kSteps, 2), kUnit / 16);  // 4-bit codes come in one load
    AG_UNROLL
    for (int half = 0; half < 2; ++half) {
      const u32 line = lane_index() / 4 + 8 * half;
      Factors<2> factors;
      AG_UNROLL
      for (int step = 0; step < kSteps; step += kTogether) {
        const int k = 16 * (first_step + step);
        if (step * 16 % kUnit == 0) factors = factors_of(row + line, k / kUnit);
        const auto codes = read<2 * kTogether>(row, line, k);
        AG_UNROLL
        for (int i = 0; i < 2 * kTogether; ++i)
          words[step + i / 2][half + i % 2 * 2] = pair(codes[i], factors);
      }
    }
  }

 private:
  // A 4-bit integer and its zero are exact in T, so only the scale and the product are rounded. f16 has too
  // little range for any scale but its own kind.
  static constexpr bool kInPairs =
      Encoding::kBits == 4 && Encoding::kIsInteger && !Encoding::kHasOffset &&
      kOneOf<typename Encoding::Zero, Absent, u8> &&
      (kSame<T, bf16> || (kSame<typename Encoding::Scale, f16> && !Encoding::kHasGlobalScale));

  template <class Factor>
  AG_DEVICE static Vec<Factor, 1> factor(const Plane<Factor>& plane, u32 row, int unit) {
    if constexpr (kSame<Factor, Absent>) return {};
    return load<1>(reinterpret_cast<const Factor*>(plane) + unit * kRows + row);
  }

  AG_DEVICE Factors<2> factors_of(u32 row, int unit) const {
    const StoredFactors<Encoding, 1> stored{factor<typename Encoding::Scale>(scales, row, unit),
                                            factor<typename Encoding::Zero>(zeros, row, unit),
                                            factor<typename Encoding::Offset>(offsets, row, unit)};
    const Factors<1> one = stored.widened(&header);
    return {one.scale[0], one.zero[0], one.offset[0]};
  }

  // For each of N eights of codes from `k` on, a word with this lane's two in its lowest places.
  template <int N>
  AG_DEVICE Vec<u32, N> read(u32 row, u32 line, int k) const {
    const char* const strip = code_bytes + Codes::plain_offset(row, 0);
    const u32 quad = lane_index() % 4;
    if constexpr (Encoding::kBits == 4) {
      return load<N, N>(reinterpret_cast<const u32*>(strip + Codes::offset(line, k / 2))) >>
             Encoding::shift_of(2 * quad);
    } else {
      Vec<u32, N> found;
      AG_UNROLL
      for (int i = 0; i < N; ++i)
        found.set(i, *reinterpret_cast<const u16*>(strip + Codes::offset(line, k + i / 2 * 16) + i % 2 * 8 +
                                                   2 * quad));
      return found;
    }
  }

  AG_DEVICE u32 pair(u32 codes, const Factors<2>& factors) const {
    const auto word = [](const Vec<f32, 2>& x) { return __builtin_bit_cast(u32, convert<T>(x)); };
    if constexpr (kInPairs) {
      constexpr f32 kUnitValue = 1 << kMantissaBits<T>;  // whose last place is worth 1
      constexpr u32 kUnitBits = kSame<T, f16> ? 0x64006400 : 0x43004300;
      const u32 shifted = masked_and_flipped(Vec<u32, 1>(codes), 0x000f000f, kUnitBits)[0];
      const u32 zero = Encoding::kHasZero ? word(factors.zero + (kUnitValue + Encoding::kBias))
                                          : kUnitBits + Encoding::kBias * 0x10001;
      return multiply_pairs<T>(subtract_pairs<T>(shifted, zero), word(factors.scale));
    } else {
      Vec<f32, 2> values;
      AG_UNROLL
      for (int i = 0; i < 2; ++i)
        values.set(i, Encoding::values(Vec<u32, 1>(codes), Encoding::shift_of(i), &header)[0]);
      return word(Encoding::weights(values, factors));
    }
  }
};

// Fills a CodeStage with cp.async. Past the end of K its codes and factors are zero bytes, and so its weights
// are finite, but they need not be zero. kStreams is for codes that few other tiles will read.
template <class Stage, int kThreads, bool kStreams>
struct CodeLoader : AsyncLoader<Stage, kThreads> {
  template <class Operand, class Tile>
  AG_DEVICE static auto open(const Operand& operand, const Tile& tile, Range rows, u32 thread) {
    // The rows are padded to a multiple of 16, and their codes to a multiple of 16 bytes.
    const Range padded{rows.first, (rows.count + 15) & ~15};
    return [matrix = operand.tensor.matrix(tile), padded, thread](Range k, Stage& stage) AG_INLINE {
      copy_codes(matrix, padded, k, stage, thread);
      copy_factors<typename Encoding::Scale>(matrix, matrix.scales_at, padded, k, stage.scales, thread);
      copy_factors<typename Encoding::Zero>(matrix, matrix.zeros_at, padded, k, stage.zeros, thread);
      copy_factors<typename Encoding::Offset>(matrix, matrix.offsets_at, padded, k, stage.offsets, thread);
      if (Stage::kHasHeader && thread < sizeof(CodeHeader) / 16)
        Base::template copy<16, true>(shared_address(&stage.header) + 16 * thread, matrix.data + 16 * thread,
                                      16);
    };
  }

 private:
  using Base = AsyncLoader<Stage, kThreads>;
  using Encoding = typename Stage::Encoding;
  using Codes = typename Stage::Codes;
  using Matrix = QuantizedMatrix<Encoding>;
  static constexpr u32 kRows = Codes::kLines;

  AG_DEVICE static void copy_codes(const Matrix& matrix, Range rows, Range k, Stage& stage, u32 thread) {
    constexpr u32 kAcross = Codes::kLength / 16, kDown = kThreads / kAcross, kInPiece = 128 / Encoding::kBits;
    static_assert(kDown % 8 == 0 || 8 % kDown == 0, "each thread must keep its place in the swizzle");
    const u32 first_line = thread / kAcross, piece = thread % kAcross;
    const int lines = int(piece * kInPiece) < k.count ? rows.count - first_line : 0;
    const u32* from = matrix.word(rows.first + first_line, u32(k.first) / Encoding::kPerWord + 4 * piece);
    u32 starts[ceil_div(8u, kDown)];  // the swizzle repeats every eight lines
    AG_UNROLL
    for (int line = 0; line < 8; line += kDown) {
      const u32 start = shared_address(&stage) + Codes::offset(first_line + line, 16 * piece);
      // ptxas 13.0 emits an illegal instruction for a copy with a cache hint if it keeps part of
      // the address in a uniform register. It cannot take apart what has been through a shuffle.
      starts[line / kDown] = kStreams ? __shfl_sync(~0u, start, lane_index()) : start;
    }
    AG_UNROLL
    for (int line = 0; line < kRows; line += kDown, from += kDown * matrix.words) {
      if (line + kDown > kRows && line + first_line >= kRows) break;
      const u32 to = starts[line % 8 / kDown] + Codes::plain_offset(line / 8 * 8, 0);
      if constexpr (kStreams) {
        Base::stream(to, from, line < lines ? 16 : 0);
      } else {
        Base::template copy<16>(to, from, line < lines ? 16 : 0);
      }
    }
  }

  template <class Factor>
  AG_DEVICE static void copy_factors(const Matrix& matrix, i64 plane_at, Range rows, Range k, void* plane,
                                     u32 thread) {
    constexpr u32 kInPiece = 16 / sizeof(Factor), kAcross = kRows / kInPiece,
                  kPieces = Stage::kUnits * kAcross;
    AG_UNROLL
    for (u32 first = 0; !kSame<Factor, Absent> && first < kPieces; first += kThreads) {
      const u32 piece = first + thread;
      const int row = piece % kAcross * kInPiece, along = piece / kAcross * Stage::kUnitDepth;
      const Factor* const from =
          matrix.template factor<Factor>(plane_at, rows.first + row, u32(k.first + along) / Encoding::kBlock);
      if (piece < kPieces)
        Base::template copy<16>(shared_address(plane) + 16 * piece, from,
                                row < rows.count && along < k.count ? 16 : 0);
    }
  }
};

}  // namespace anygemm
