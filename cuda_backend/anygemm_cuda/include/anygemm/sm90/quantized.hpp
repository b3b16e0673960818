// The parts of the Hopper pipeline that are for quantised operands.
#pragma once

#include "../cuda/code_stage.hpp"
#include "../sm80/mma.hpp"
#include "tma.hpp"
#include "wgmma.hpp"

namespace anygemm::sm90 {

// The atom for an A in a CodeStage. wgmma can take A from registers, so one part of a slab is expanded while
// the part before it is multiplied.
template <class Config, class Wgmma>
struct ExpandingAtom : WgmmaAtom<Config, Wgmma> {
  template <class StageA, class StageB>
  AG_DEVICE void multiply(const StageA& a, const StageB& b, u32 row, bool first) {
    constexpr int kStrips = Config::kBlockM / 64, kSteps = Config::kExpandedSteps;
    const u32 own_row = row + threadIdx.x / 32 % 4 * 16;
    AG_UNROLL
    for (int part = 0; part < Config::kTileK / (16 * kSteps); ++part) {
      u32 words[kStrips][kSteps][4];
      AG_UNROLL
      for (int strip = 0; strip < kStrips; ++strip) {
        a.expand(own_row + 64 * strip, part * kSteps, words[strip]);
        AG_UNROLL
        for (auto& fragment : words[strip]) pin(fragment);
      }
      wgmma_fence();
      AG_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        const int k = 16 * (part * kSteps + step);
        AG_UNROLL
        for (int strip = 0; strip < kStrips; ++strip)
          Wgmma::issue(this->acc[strip], words[strip][step], describe(b, 0, k), !first || k > 0);
      }
      wgmma_commit();
      wgmma_wait<1>();
    }
  }
};

// The same for a tile of few columns. A wgmma takes about 32 cycles to read A from registers, however narrow
// it is, and an mma.sync far fewer. A tile may be under 64 rows high, so that a small product still has one
// for each multiprocessor. Several warps then have the same rows, and each takes a part of every slab.
template <class Config>
struct WarpAtom {
  static constexpr int kStrips = ceil_div(Config::kBlockM, 64), kAcross = Config::kTileN / 16,
                       kCount = 8 * kAcross;
  static constexpr int kWarpsDown = least(4, Config::kBlockM / 16), kParts = 4 / kWarpsDown;
  static constexpr bool kOverlapsSlabs = false, kReadsStages = true;

  f32 acc[kStrips][kCount] = {};

  template <class StageA, class StageB>
  AG_DEVICE void multiply(const StageA& a, const StageB& b, u32 row, bool) {
    using T = typename StageB::Element;
    constexpr int kOwnSteps = Config::kTileK / 16 / kParts, kSteps = least(8, kOwnSteps);
    const u32 warp = threadIdx.x / 32 % 4;
    AG_UNROLL
    for (int strip = 0; strip < kStrips; ++strip) {
      AG_UNROLL
      for (int done = 0; done < kOwnSteps; done += kSteps) {
        const int first = warp / kWarpsDown * kOwnSteps + done;
        u32 words[kSteps][4];
        a.expand(row + 64 * strip + warp % kWarpsDown * 16, first, words);
        AG_UNROLL
        for (int i = 0; i < kSteps * kAcross; ++i) {
          const int step = i / kAcross, j = i % kAcross;
          sm80::Fragment<T, true> columns;
          columns.load(b, 16 * j, first + step);
          f32* const sums = (step % 2 ? odd_steps_ : acc)[strip] + 8 * j;
          nvidia::mma_16x8<T, T>(sums, words[step], columns.words);
          nvidia::mma_16x8<T, T>(sums + 4, words[step], columns.words + 2);
        }
      }
    }
  }

  AG_DEVICE void finish() {
    AG_UNROLL
    for (int i = 0; i < kStrips * kCount; ++i)
      acc[i / kCount][i % kCount] += odd_steps_[i / kCount][i % kCount];
  }

 private:
  f32 odd_steps_[kStrips][kCount] = {};  // a second chain, as each instruction waits for the one before
};

// A stage of 8-bit codes that wgmma multiplies as they are, with each row's scale for the slab.
template <class Tile, class Scale>
struct ScaledStage : Tile {
  Scale scales[Tile::kLines];

  AG_DEVICE f32 scale(u32 row) const { return convert<f32>(load<1>(scales + row))[0]; }
};

template <class Codes, class Quantized>
struct ScaledTensor {
  Codes codes;
  Quantized quantized;
};

// Each block of a cluster loads all the scales for itself.
template <class Codes, class Scale>
struct ScaledLoader : Codes {
  using Stage = ScaledStage<typename Codes::Stage, Scale>;
  static constexpr int kArrivals = 2;

  template <class Tensor>
  AG_DEVICE static void start(const Tensor& tensor) {
    Codes::start(tensor.codes);
  }

  template <class Tensor, class Tile>
  AG_DEVICE static auto open(const Tensor& tensor, const Tile& tile, Range rows, u32 thread) {
    return [&tensor, &tile, rows, thread](Range k, Stage& stage, u32 barrier) AG_INLINE {
      Codes::open(tensor.codes, tile, rows, thread)(k, stage, barrier);
      const auto matrix = tensor.quantized.matrix(tile);
      const u32 block = u32(k.first) / decltype(tensor.quantized)::Encoding::kBlock;
      const u32 bytes = (greatest(rows.count, 0) + 15) / 16 * 16 * sizeof(Scale);  // the rows are padded
      arrive_expecting(barrier, bytes);
      if (bytes)
        bulk_load(shared_address(stage.scales),
                  matrix.template factor<Scale>(matrix.scales_at, rows.first, block), bytes, barrier);
    };
  }
};

// The atom for two ScaledStages. Each slab's sums are scaled as they are added to the total. If all of a
// tile's columns share one scale, that takes no more instructions than PromotingAtom.
template <class Config, class Wgmma, class Partial>
struct ScalingAtom {
  static constexpr int kStrips = Config::kBlockM / 64, kCount = Config::kTileN / 2;
  static constexpr bool kOverlapsSlabs = false, kReadsStages = !Config::kColumnsShareScale;

  f32 acc[kStrips][kCount] = {};

  template <class StageA, class StageB>
  AG_DEVICE void multiply(const StageA& a, const StageB& b, u32 row, bool) {
    AG_UNROLL
    for (int strip = 0; strip < kStrips; ++strip) {
      wgmma_fence();
      AG_UNROLL
      for (int k = 0; k < Config::kTileK; k += Wgmma::kStepK)
        Wgmma::issue(partial_, describe(a, row + 64 * strip, k), describe(b, 0, k), k > 0);
      wgmma_commit();
      const u32 own_row = row + 64 * strip + threadIdx.x / 32 % 4 * 16 + lane_index() / 4;
      const f32 of_all = Config::kColumnsShareScale ? b.scale(0) : 1;
      f32 of_rows[2] = {a.scale(own_row) * of_all, a.scale(own_row + 8) * of_all};
      pin(of_rows);
      wgmma_wait<0>();
      pin(partial_);
      AG_UNROLL
      for (int i = 0; i < kCount; ++i) {
        f32 sum = partial_[i];
        if constexpr (!Config::kColumnsShareScale) sum *= b.scale(i / 4 * 8 + lane_index() % 4 * 2 + i % 2);
        acc[strip][i] = fmaf(sum, of_rows[i / 2 % 2], acc[strip][i]);
      }
      pin(acc[strip]);
    }
  }

  AG_DEVICE void finish() {}

 private:
  Partial partial_[kCount];
};

}  // namespace anygemm::sm90
