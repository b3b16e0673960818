// The kernel of `quantize`. A work-group takes a tile of whole blocks. It finds each block's scale, and then
// encodes the tile, which is still in the cache. Config has the largest magnitude of a code, kLargest.
#pragma once

#include "../quantized/tensor.hpp"
#include "teams.hpp"

namespace anygemm {

// The extremes of some values and zero. With a NaN or an infinity among them, `poison` is NaN.
struct Extremes {
  f32 low, high, poison;

  AG_DEVICE f32 magnitude() const { return greatest(-low, high) + poison; }
};

// Every member of the team gets the extremes of a window.
template <class Config, class Window>
AG_DEVICE Extremes extremes_of(const Window& window, const Team<Config>& team) {
  constexpr int kLanes = Config::kLanes;
  Vec<f32, kLanes> low(0), high(0), poison(0);
  for (int line = 0; line < window.lines; ++line) {
    for (int at = team.member() * kLanes; at < window.length; at += Config::kTeam * kLanes) {
      const auto values = convert<f32>(window.template load<kLanes>(line, at));
      low = select(values < low, values, low), high = select(values > high, values, high);
      poison = multiply_add(values, 0, poison);
    }
  }
  const auto merge = [](Extremes& all, const Extremes& part) AG_INLINE {
    all = {least(all.low, part.low), greatest(all.high, part.high), all.poison + part.poison};
  };
  Extremes own{};
  each_lane(count_to<kLanes>(), [&](int i) AG_INLINE { merge(own, {low[i], high[i], poison[i]}); });
  return team.combine(own, merge);
}

// Writes the largest magnitude in each tile, for a format that has a global scale. A group is one team.
template <class Config>
struct SurveyMainloop {
  using Shared = TeamSlots<Config>;

  template <class Params, class Scheduler, class Sink>
  AG_DEVICE static void run(const Params& params, const Group& group, Shared& shared, Scheduler& scheduler,
                            Sink&) {
    group.await_inputs();
    for (; !scheduler.done() && !stopped<Config>(group); scheduler.advance()) {
      const auto tile = scheduler.tile();
      const Team<Config> team(group, shared.slots, 0, false);
      const f32 magnitude = extremes_of(params.source.window(tile), team).magnitude();
      if (team.writes()) params.largest.matrix(tile).data[tile.rows.first / params.tiling.tile_m] = magnitude;
    }
  }
};

template <class Config, class Encoding>
struct QuantizeMainloop {
  using Shared = TeamSlots<Config>;

  template <class Params, class Scheduler, class Sink>
  AG_DEVICE static void run(const Params& params, const Group& group, Shared& shared, Scheduler& scheduler,
                            Sink&) {
    group.await_inputs();
    for (; !scheduler.done() && !stopped<Config>(group); scheduler.advance()) {
      const auto tile = scheduler.tile();
      const Matrix to = params.codes.matrix(tile);
      // The tiles also cover the padding, where the source reads as zero.
      const auto source = params.source.matrix(tile);
      const auto from =
          source.window({tile.rows.first, int(least<i64>(tile.rows.count, source.lines - tile.rows.first))},
                        {tile.cols.first, int(least<i64>(tile.cols.count, source.length - tile.cols.first))});

      CodeHeader header = params.header;
      if constexpr (Encoding::kHasGlobalScale) {
        const f32 global_scale = *params.largest.matrix(tile).data / (448 * Config::kLargest);
        header.global_scale = global_scale == 0 ? 1 : global_scale;
      }
      if (tile.rows.first + tile.cols.first + group.item() == 0) *to.header() = header;

      write_factors(from, to, tile, params.block_rows, header, group, shared);
      group.barrier();
      write_codes(from, to, tile, header, group);
    }
  }

 private:
  using Matrix = QuantizedMatrix<Encoding>;
  using Scale = typename Encoding::Scale;
  static constexpr int kLanes = Config::kLanes, kBlock = Encoding::kBlock;
  using Values = Vec<f32, kLanes>;
  using Codes = Vec<u32, kLanes>;

  template <class Window, class Tile>
  AG_DEVICE static void write_factors(const Window& from, const Matrix& to, const Tile& tile, int block_rows,
                                      const CodeHeader& header, const Group& group, Shared& shared) {
    const u32 across = ceil_div(greatest(from.length, 0), kBlock);
    const u32 blocks = ceil_div(tile.rows.count, block_rows) * across;
    for (u32 first = 0; first < blocks; first += Config::kItems / Config::kTeam) {
      const u32 own = first + group.item() / Config::kTeam, block = least(own, blocks - 1);
      const int row = block / across * block_rows, col = block % across * kBlock;
      auto window = from.from(row, col);
      window.lines = least(window.lines, block_rows), window.length = least(window.length, kBlock);

      const Team<Config> team(group, shared.slots, 0, own >= blocks);
      const Extremes extremes = extremes_of(window, team);
      const Vec<Scale, 1> scale = scale_for(extremes, header);
      const int end = team.is_spare ? 0 : least(row + block_rows, tile.rows.count);
      for (int line = row + team.member(); line < end; line += Config::kTeam) {
        const u32 at = tile.rows.first + line, index = (tile.cols.first + col) / kBlock;
        store(to.template factor<Scale>(to.scales_at, at, index), scale);
        if constexpr (Encoding::kHasZero)
          store(to.template factor<u8>(to.zeros_at, at, index),
                convert<u8>(-divided_by(scale, extremes.low)));
      }
    }
  }

  AG_DEVICE static Vec<Scale, 1> scale_for(const Extremes& extremes, const CodeHeader& header) {
    constexpr f32 kLargest = Config::kLargest;
    const f32 magnitude = extremes.magnitude();
    if constexpr (Encoding::kHasZero) {
      return extremes.high / kLargest - extremes.low / kLargest + extremes.poison;
    } else if constexpr (kSame<Scale, e8m0>) {
      // As the OCP's specification has it: the largest element gets the largest exponent that a code has.
      constexpr int kTopExponent = (__builtin_bit_cast(u32, kLargest) >> 23) - 127;
      const int exponent = __builtin_bit_cast(u32, magnitude) >> 23 & 255;
      return exponent == 255 ? 255 : greatest(0, exponent - kTopExponent);
    } else if constexpr (kSame<Scale, e4m3>) {
      return convert<e4m3>(
          Vec<f32, 1>(least(448.0f, magnitude / kLargest / header.global_scale) + extremes.poison));
    } else {
      return magnitude / kLargest;
    }
  }

  // A block of zeros has a scale of zero.
  template <int N>
  AG_DEVICE static Vec<f32, N> divided_by(const Vec<f32, N>& scale, const Like<f32, N>& values) {
    return values / select(scale > 0, scale, 1);
  }

  template <class Window, class Tile>
  AG_DEVICE static void write_codes(const Window& from, const Matrix& to, const Tile& tile,
                                    const CodeHeader& header, const Group& group) {
    const u32 across = tile.cols.count / kLanes;
    for (u32 run = group.item(); run < tile.rows.count * across; run += Config::kItems) {
      const int line = run / across, offset = run % across * kLanes;
      const u32 row = tile.rows.first + line, column = tile.cols.first + offset;
      Codes codes(0);
      if (const int count = from.remaining(line, offset); count > 0) {
        const Factors<kLanes> factors = factors_of(to, row, column, count, header);
        const Values values = convert<f32>(from.template load<kLanes>(line, offset));
        codes = encoded(divided_by(factors.scale, values), factors.zero, header);
      }
      constexpr int kPerWord = Encoding::kPerWord;
      each_lane(count_to<kLanes / kPerWord>(), [&](int word) AG_INLINE {
        u32 bits = 0;
        each_lane(count_to<kPerWord>(),
                  [&](int i) AG_INLINE { bits |= codes[word * kPerWord + i] << Encoding::shift_of(i); });
        *to.word(row, column / kPerWord + word) = bits;
      });
    }
  }

  AG_DEVICE static Factors<kLanes> factors_of(const Matrix& to, u32 row, u32 column, int count,
                                              const CodeHeader& header) {
    Factors<kLanes> all{Values(0), Values(0), Values(0)};
    each_lane(count_to<kLanes>(), [&](int i) AG_INLINE {
      const int step = kBlock % kLanes ? least(i, count - 1) : 0;
      const Factors<1> one = to.template factors<1>(row, column + step).widened(&header);
      all.scale.set(i, one.scale[0]), all.zero.set(i, one.zero[0]);
    });
    return all;
  }

  // The nearest codes, for values that have been divided by their scale. A tie goes to the even one.
  AG_DEVICE static Codes encoded(Values values, const Values& zero, const CodeHeader& header) {
    constexpr f32 kLargest = Config::kLargest;
    const auto clamped = [](const Values& x, f32 low)
                             AG_INLINE { return select(x > low, select(x < kLargest, x, kLargest), low); };
    if constexpr (Encoding::kIsInteger) {
      // Adding 1.5 * 2^23 rounds a value, and leaves it in the lowest bits.
      constexpr f32 kRounder = 3 << 22;
      if constexpr (Encoding::kHasZero) values = values + kRounder - kRounder + zero;
      const Codes whole = bit_cast<u32>(clamped(values, Encoding::kHasZero ? 0 : -kLargest) + kRounder);
      return ((whole + Encoding::kBias) ^ Encoding::kFlip) & ((1 << Encoding::kBits) - 1);
    } else if constexpr (Encoding::kCode == Code::kTable) {
      // A table that has a sign bit rises through its first half, and any other through all of it.
      constexpr bool kHasSign = Config::kHasSignBit;
      const Values sought = kHasSign ? abs(values) : values;
      Codes codes = kHasSign ? bit_cast<u32>(values) >> 31 << 3 : Codes(0);
      each_lane(count_to<(kHasSign ? 7 : 15)>(), [&](int i) AG_INLINE {
        const f32 middle = (header.table[i] + header.table[i + 1]) / 2;
        codes = codes - c_cast<u32>(i % 2 ? sought >= middle : sought > middle);
      });
      return codes;
    } else {
      return c_cast<u32>(convert<e4m3>(clamped(values, -kLargest)));
    }
  }
};

}  // namespace anygemm
