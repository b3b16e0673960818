// A CPU's product of 8-bit rows of A with the integer codes of B. K is taken in rounds, within which neither
// operand's scale changes. A round is summed in integers, and then scaled and added to the f32 sums.
#pragma once

#include "../universal/cpu_shape.hpp"
#include "cpu_panels.hpp"

namespace anygemm::universal {

template <int kRound>
struct RoundOfRow {
  i8 codes[kRound];
  f32 scale;
  f32 total;  // of the codes, for B's zero and offset
};

// The copy policy of A. It keeps the codes of an A that is quantised already, and rounds any other.
template <class Config, class Operand, int kRows, int kWidth>
struct RoundRows : NotedSlab<Operand> {
  using NotedSlab<Operand>::NotedSlab;
  using Window = typename Operand::Window;
  static constexpr int kRound = Config::kRound, kLanes = Config::kLanes, kVectors = kRound / kLanes;
  using Round = RoundOfRow<kRound>;

  struct Stage {
    alignas(64) Round panels[kRows / kWidth][Config::kTileK / kRound][kWidth];

    template <class Use>
    AG_DEVICE void with_panel(int first, Use use) const {
      use(panels[first / kWidth][0]);
    }
  };

  AG_DEVICE void commit(Stage& stage) const {
    const Window window = this->window;
    AG_NO_UNROLL
    for (int row = 0; row < ceil_div(window.lines, kWidth) * kWidth; ++row) {
      const auto line = window.line(row);
      AG_NO_UNROLL
      for (int k = 0; k < window.length; k += kRound) {
        Round& round = stage.panels[row / kWidth][k / kRound][row % kWidth];
        Vec<f32, kLanes> values[kVectors];
        round.scale = read(line, k, values);
        round.total = put(values, round.codes);
      }
    }
  }

 private:
  // Gives values from -128 to 127, and returns their scale.
  template <class Line>
  AG_DEVICE static f32 read(const Line& line, int k, Vec<f32, kLanes> (&values)[kVectors]) {
    if constexpr (kExpands<Line> && !Config::kRoundsA) {
      AG_NO_UNROLL
      for (int i = 0; i < kVectors; ++i) {
        const auto run = line.template hold<kLanes, false>(0, k + i * kLanes);
        values[i] = run.padded(run.values());
      }
      const auto first = line.template hold<1, false>(0, k);
      return first.factors.widened(first.header).scale[0];
    } else {
      if (!kExpands<Line> && line.remaining(0, k) >= kRound) {
        AG_UNROLL
        for (int i = 0; i < kVectors; ++i)
          values[i] = promote<f32>(line.template load_inside<kLanes>(0, k + i * kLanes));
      } else {
        AG_NO_UNROLL
        for (int i = 0; i < kVectors; ++i)
          values[i] = promote<f32>(line.template load<kLanes>(0, k + i * kLanes));
      }
      // Magnitudes are compared as integers, so that a NaN or an infinity is the largest. Either makes the
      // scale NaN.
      Vec<i32, kLanes> bits = zeros<i32, kLanes>();
      AG_UNROLL
      for (const auto& each : values) bits = larger(bits, bit_cast<i32>(abs(each)));
      const f32 largest = __builtin_bit_cast(f32, largest_lane(bits));
      AG_UNROLL
      for (auto& each : values) each = each / (largest == 0 ? 1 : largest) * 127;
      return largest / 127 + 0 * largest;
    }
  }

  // Adding 1.5 * 2^23 rounds a value, and leaves it in the lowest bits. Returns the sum of the codes.
  AG_DEVICE static f32 put(const Vec<f32, kLanes> (&values)[kVectors], i8* codes) {
    constexpr f32 kRounder = 3 << 22;
    Vec<i32, kLanes> total = zeros<i32, kLanes>();
    AG_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      const auto whole = bit_cast<i32>(values[i] + kRounder) - __builtin_bit_cast(i32, kRounder);
      store(codes + i * kLanes, c_cast<i8>(whole));
      total = total + whole;
    }
    return sum_lanes(total)[0];
  }

  template <int N>
  AG_DEVICE static Vec<i32, N> larger(const Vec<i32, N>& a, const Vec<i32, N>& b) {
    return select(a < b, b, a);
  }

  template <int N>
  AG_DEVICE static i32 largest_lane(const Vec<i32, N>& x) {
    if constexpr (N == 1) {
      return x[0];
    } else {
      return largest_lane(
          larger(lanes_from<0>(x, x, count_to<N / 2>()), lanes_from<N / 2>(x, x, count_to<N / 2>())));
    }
  }
};

// The Instruction adds the products of four signed bytes of A and four bytes of B in each lane. B's bytes are
// unsigned unless it has kSignedB. If it has `total`, it takes only 4-bit values of B, and keeps its sums in
// a form of its own.
template <class Config, class Instruction>
class BlockAtom : public TileInMemory<Config> {
  using Base = TileInMemory<Config>;
  static constexpr int kBlockM = Config::kBlockM, kLanes = Config::kLanes, kRound = Config::kRound;
  static constexpr int kVectors = Config::kBlockN / kLanes;
  static constexpr bool kTakesNibbles = requires { Instruction::total(Vec<i32, kLanes>()); };
  static constexpr bool kSignedB = requires { requires Instruction::kSignedB; };
  using Round = RoundOfRow<kRound>;
  using Words = Vec<u32, kLanes>;
  using Sums = Vec<i32, kLanes>;

 public:
  using Base::Base;

  template <class StageA, class StageB, class Outlet = NoOutlet>
  AG_DEVICE void accumulate(const StageA& stage_a, const StageB& stage_b, int depth, Outlet outlet = {}) {
    this->each_stretch(stage_a, stage_b, outlet, [&](const Round* a, Stretch stretch, Lookaheads&) AG_INLINE {
      this->each_block(stage_b, stretch, [&](const auto b, int col) AG_INLINE {
        if (stretch.end_col - col > (kVectors - 1) * kLanes)
          return add_block<kVectors>(a, b, depth, stretch.row, col, 0);
        AG_NO_UNROLL
        for (int offset = 0; col + offset < stretch.end_col; offset += kLanes)
          add_block<1>(a, b, depth, stretch.row, col, offset);
      });
    });
  }

 private:
  template <int kWidth, class PanelB>
  AG_DEVICE void add_block(const Round* a, const PanelB& b, int depth, int row, int col, int offset) const {
    using Encoding = typename PanelB::Encoding;
    // An 8-bit code that is too large for the instruction is taken as two digits.
    constexpr int kDigits = kTakesNibbles && Encoding::kBits == 8 ? 2 : 1;
    constexpr int kBias = Encoding::kBias - (kSignedB && Encoding::kBits == 8 ? 128 : 0);

    f32* const corner = this->at(row, col + offset);
    const i64 pitch = this->pitch_;
    if (this->empty_) {
      each_sum<kBlockM, kWidth>(
          [&](int i, int j) AG_INLINE { store(corner + i * pitch + j * kLanes, zeros<f32, kLanes>()); });
    }
    const u32* streams[kWidth];
    each_sum<1, kWidth>([&](int, int j) AG_INLINE { streams[j] = b.words(offset + j * kLanes, 0); });

    AG_NO_UNROLL
    for (int k = 0; k < depth; k += kRound, a += kBlockM) {
      each_lane(count_to<kDigits>(), [&](int digit) AG_INLINE {
        Sums sums[kBlockM][kWidth];
        sum_round<PanelB>(sums, a, streams, k, least(kRound, depth - k), digit);
        each_sum<1, kWidth>([&](int, int j) AG_INLINE {
          const Factors<kLanes> factors = b.factors(offset + j * kLanes, k);
          const Vec<f32, kLanes> zero = Encoding::kHasZero ? factors.zero + kBias : Vec<f32, kLanes>(kBias);
          each_sum<1, kBlockM>([&](int, int i) AG_INLINE {
            f32* const sum = corner + i * pitch + j * kLanes;
            Vec<f32, kLanes> part = c_cast<f32>(total(sums[i][j]) << 4 * digit), earlier = load<kLanes>(sum);
            if (digit == kDigits - 1) {
              if (Encoding::kHasZero || kBias) part = multiply_add(-zero, a[i].total, part);
              if (Encoding::kHasOffset)
                earlier = multiply_add(factors.offset, a[i].scale * a[i].total, earlier);
            }
            store(sum, multiply_add(part * factors.scale, a[i].scale, earlier));
          });
        });
      });
    }
  }

  template <class PanelB, int kWidth>
  AG_DEVICE static void sum_round(Sums (&sums)[kBlockM][kWidth], const Round* a,
                                  const u32* (&streams)[kWidth], int first_k, int depth, int digit) {
    using Encoding = typename PanelB::Encoding;
    constexpr int kPerWord = Encoding::kPerWord, kPanel = Encoding::kPanel;
    constexpr u32 kFlips = Encoding::kBits == 8 ? (Encoding::kFlip ^ (kSignedB ? 0x80 : 0)) * 0x01010101 : 0;
    constexpr u32 kMask = Encoding::kBits == 4 || kTakesNibbles ? 0x0f0f0f0f : ~0u;

    each_sum<kBlockM, kWidth>([&](int i, int j) AG_INLINE { sums[i][j] = Sums(0); });
    const auto add_word = [&](i64 k) AG_INLINE {
      each_lane(count_to<kPerWord / 4>(), [&](int quad) AG_INLINE {
        Words quads[kWidth];
        each_sum<1, kWidth>([&](int, int j) AG_INLINE {
          const u32* const words = streams[j] + (first_k + k) * (kPanel / kPerWord);
          if (quad + digit == 0 && j * kLanes % kPanel == 0) PanelB::prefetch(words);
          quads[j] = (load<kLanes>(words) ^ kFlips) >> 4 * (quad + digit) & kMask;
        });
        each_sum<kBlockM, kWidth>([&](int i, int j) AG_INLINE {
          u32 from_a;
          __builtin_memcpy(&from_a, a[i].codes + k + 4 * quad, 4);
          sums[i][j] = Instruction::apply(from_a, quads[j], sums[i][j]);
          if (j == kWidth - 1) each_sum<1, kWidth>([&](int, int done) AG_INLINE { settle(sums[i][done]); });
        });
      });
    };
    // Rows are padded to 32 codes, and past the end of K those meet zeros in A.
    constexpr int kUnrolled = kWidth < kVectors ? kPerWord : least(kRound, 32);
    i64 k = 0;
    AG_NO_UNROLL
    do {
      each_lane(count_to<kUnrolled / kPerWord>(), [&](int word) AG_INLINE { add_word(k + word * kPerWord); });
    } while (kUnrolled < kRound && (k += kUnrolled) < depth);
  }

  AG_DEVICE static Sums total(const Sums& sums) {
    if constexpr (kTakesNibbles) return Instruction::total(sums);
    return sums;
  }
};

}  // namespace anygemm::universal
