// TMA as the loader of a convolution's windows. In its im2col mode it walks through the output pixels by
// itself, across lines and images, and brings some channels of one tap for each. Padding reads as zero.
#pragma once

#include <anygemm/operands/windows.hpp>

#include "tma.hpp"

namespace anygemm::sm90 {

// The map's axes are the channels of all groups, then space from the last axis to the first, then the images.
template <class Windows>
struct Im2colTensor {
  TensorMap map;
  Windows windows;
  i64 all_channels;
};

#define AG_IM2COL(rank, coordinates, offsets)                                 \
  if constexpr (kMulticast) {                                                 \
    AG_IM2COL_ASM(rank, ".multicast::cluster", coordinates, offsets ", %11"); \
  } else {                                                                    \
    AG_IM2COL_ASM(rank, "", coordinates, offsets);                            \
  }
#define AG_IM2COL_ASM(rank, suffix, coordinates, rest)                                            \
  asm volatile("cp.async.bulk.tensor." rank                                                       \
               ".shared::cluster.global.im2col.mbarrier::complete_tx::bytes" suffix               \
               " [%0], [%1, " coordinates "], [%2], " rest ";" ::"r"(to),                         \
               "l"(&map), "r"(barrier), "r"(channel), "r"(image), "r"(corner[0]), "r"(corner[1]), \
               "r"(corner[2]), "h"(shift[0]), "h"(shift[1]), "h"(shift[2]), "h"(members)          \
               : "memory")

// `corner` is that of the first pixel's window, and `shift` is where the tap lies in a window.
template <int kRank, bool kMulticast>
AG_DEVICE void tma_load_windows(u32 to, const TensorMap& map, int channel, int image, const int (&corner)[3],
                                const u16 (&shift)[3], u32 barrier, u16 members) {
  if constexpr (kRank == 1) {
    AG_IM2COL("3d", "{%3, %5, %4}", "{%8}")
  } else if constexpr (kRank == 2) {
    AG_IM2COL("4d", "{%3, %6, %5, %4}", "{%9, %8}")
  } else {
    AG_IM2COL("5d", "{%3, %7, %6, %5, %4}", "{%10, %9, %8}")
  }
}
#undef AG_IM2COL_ASM
#undef AG_IM2COL

// A line of the stage is one pixel, and each of its blocks lies within one tap. So pixels are the rows of a
// stage that runs along K, and the K of one that runs across. The blocks of a cluster share it as for
// TmaLoader.
template <class Stage, int kSharers, int kSpacing>
struct Im2colLoader : TmaLoader<Stage, kSharers, kSpacing> {
  template <class Tensor, class Tile>
  AG_DEVICE static auto open(const Tensor& tensor, const Tile& tile, Range rows, u32) {
    if constexpr (Stage::kAlongK) {
      return
          [&tensor, &tile, pixels = pixels_from(tensor, tile, rows.first)](Range k, Stage& stage, u32 barrier)
              AG_INLINE { load(tensor, pixels, taps_of(tensor, tile, k), stage, barrier); };
    } else {
      return [&tensor, &tile, taps = taps_of(tensor, tile, rows)](Range k, Stage& stage, u32 barrier)
                 AG_INLINE { load(tensor, pixels_from(tensor, tile, k.first), taps, stage, barrier); };
    }
  }

 private:
  using Base = TmaLoader<Stage, kSharers, kSpacing>;
  static constexpr int kBlocks = Stage::kLength / Stage::kBlockLength;
  template <class Tensor>
  static constexpr int kRank = sizeof(Tensor::windows.axes) / sizeof(Tensor::windows.axes[0]);

  // The window of the first pixel that this block of the cluster loads.
  struct Pixels {
    int image, corner[3];
  };
  // For each block of the stage: its first channel, and where its tap lies in a window.
  struct Taps {
    int channel[kBlocks];
    u16 shift[kBlocks][3];
  };

  AG_DEVICE static u32 first_line() { return Base::share() * (Stage::kLines / kSharers); }

  template <class Tensor, class Tile>
  AG_DEVICE static Pixels pixels_from(const Tensor& tensor, const Tile& tile, i64 first) {
    u32 pixel = tensor.windows.pixel(tile, first + first_line());
    Pixels pixels = {};
    AG_UNROLL
    for (int i = kRank<Tensor> - 1; i >= 0; --i) pixels.corner[i] = tensor.windows.take_corner(i, pixel);
    pixels.image = pixel;
    return pixels;
  }

  template <class Tensor, class Tile>
  AG_DEVICE static Taps taps_of(const Tensor& tensor, const Tile& tile, Range columns) {
    Taps taps = {};
    AG_UNROLL
    for (int block = 0; block < kBlocks; ++block) {
      const auto column = tensor.windows.column(tile, columns.first + block * Stage::kBlockLength);
      // Past the end it reads channels that do not exist, as zeros.
      const bool exists = block * Stage::kBlockLength < columns.count;
      const int channel = int(tile.batch[0]) * int(tensor.windows.group_stride) + column.channel;
      taps.channel[block] = exists ? channel : tensor.all_channels;
      AG_UNROLL
      for (int i = 0; i < kRank<Tensor>; ++i) taps.shift[block][i] = exists ? column.shift[i] : 0;
    }
    return taps;
  }

  template <class Tensor>
  AG_DEVICE static void load(const Tensor& tensor, const Pixels& pixels, const Taps& taps, Stage& stage,
                             u32 barrier) {
    arrive_expecting(barrier, sizeof(stage.bytes));
    AG_UNROLL
    for (int block = 0; block < kBlocks; ++block) {
      const u32 to = shared_address(&stage) + Stage::plain_offset(first_line(), block * Stage::kBlockLength);
      tma_load_windows<kRank<Tensor>, (kSharers > 1)>(to, tensor.map, taps.channel[block], pixels.image,
                                                      pixels.corner, taps.shift[block], barrier,
                                                      Base::sharers());
    }
  }
};

}  // namespace anygemm::sm90
