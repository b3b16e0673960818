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

// Each block of the stage lies within one tap. The blocks of a cluster share it as for TmaLoader.
template <class Stage, int kSharers, int kSpacing>
struct Im2colLoader : TmaLoader<Stage, kSharers, kSpacing> {
  using Base = TmaLoader<Stage, kSharers, kSpacing>;

  template <class Tensor, class Tile>
  AG_DEVICE static auto open(const Tensor& tensor, const Tile& tile, Range rows, u32) {
    constexpr int kRank = sizeof(tensor.windows.axes) / sizeof(tensor.windows.axes[0]);
    const auto& windows = tensor.windows;
    const u32 first_line = Base::share() * (Stage::kLines / kSharers);
    u32 pixel = windows.pixel(tile, rows.first + first_line);
    int corner[3] = {};
    AG_UNROLL
    for (int i = kRank - 1; i >= 0; --i) corner[i] = windows.take_corner(i, pixel);

    return [&tensor, &tile, first_line, corner, image = pixel](Range k, Stage& stage, u32 barrier) AG_INLINE {
      arrive_expecting(barrier, sizeof(stage.bytes));
      AG_UNROLL
      for (int block = 0; block < Stage::kLength; block += Stage::kBlockLength) {
        const auto column = tensor.windows.column(tile, k.first + block);
        const bool is_past_k = block >= k.count;  // then it reads channels that do not exist, as zeros
        const int channel = is_past_k
                                ? tensor.all_channels
                                : int(tile.batch[0]) * int(tensor.windows.group_stride) + column.channel;
        u16 shift[3] = {};
        AG_UNROLL
        for (int i = 0; i < kRank; ++i) shift[i] = is_past_k ? 0 : column.shift[i];
        tma_load_windows<kRank, (kSharers > 1)>(
            shared_address(&stage) + Stage::plain_offset(first_line, block), tensor.map, channel, image,
            corner, shift, barrier, Base::sharers());
      }
    };
  }
};

}  // namespace anygemm::sm90
