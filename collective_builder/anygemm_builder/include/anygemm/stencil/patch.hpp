// What some whole lines of a convolution's result read of its input, in work-group memory.
#pragma once

#include "addresses.hpp"
#include "copy_ahead.hpp"

namespace anygemm::stencil {

// A convolution's input. Offsets within one image fit in 32 bits.
template <class T>
struct Images {
  const T* data;
  i64 image_stride;
  i32 line_stride, pixel_stride, channel_stride;
  i32 height, channels, top;  // `top` is the padding above the first line
};

// A pixel's channels are adjacent here, whatever their order in the input, and the padding is written out as
// zeros. So a filter finds each value at a constant distance from its first, and tests no bounds.
template <class Config>
class Patch {
  using T = typename Config::Input;
  static constexpr int kHeight = Config::kPatchHeight, kWidth = Config::kPatchWidth;
  static constexpr int kLeft = Config::kPatchLeft, kCopied = Config::kCopiedWidth;
  static constexpr int kAccess = Config::kAccess;  // 0 if the input's channels are not adjacent

  // A piece is the channels of one pixel that a work-item copies together. The work-items share out the
  // pieces of the first kTogether lines in kRounds, and each steps down the patch from there.
  static constexpr int kPiece = Config::kPiece, kAcross = Config::kPatchChannels / kPiece;
  static constexpr int kTogether = Config::kLinesTogether, kPlaces = kTogether * kCopied * kAcross;
  static constexpr int kRounds = ceil_div(kPlaces, Config::kItems), kSteps = ceil_div(kHeight, kTogether);

  // A compiler would unpack short elements, only to pack them again.
  using Word = If<kAccess * sizeof(T) >= 4, u32, T>;
  static constexpr int kWords = kPiece * sizeof(T) / sizeof(Word);
  using Piece = Vec<Word, kWords>;

 public:
  static constexpr int kPitch = Config::kPatchPitch, kLinePitch = kWidth * kPitch;

  AG_DEVICE const T* at(int line, int pixel, int channel) const {
    return values_ + (line * kLinePitch + pixel * kPitch + channel);
  }

  // Clears the pixels before and after each line of the input, which are the same for every tile.
  AG_DEVICE void clear_margins(u32 item) {
    constexpr u32 kMargin = (kWidth - kCopied) * kAcross;
    if constexpr (kMargin > 0) {
      AG_NO_UNROLL
      for (u32 i = item; i < kHeight * kMargin; i += Config::kItems) {
        const int pixel = i % kMargin / kAcross;
        write(at(i / kMargin, pixel < kLeft ? pixel : pixel + kCopied, i % kAcross * kPiece),
              zeros<Word, kWords>());
      }
    }
  }

  // Copies the rest, or starts to; see `await`. `meanwhile` is called once, while loads are in flight.
  template <class Tile, class Meanwhile>
  AG_DEVICE void fill(const Images<T>& x, const Tile& tile, const Group& group, Meanwhile meanwhile) {
    const int first_channel = u32(tile.cols.first) / Config::kFilters * Config::kChannels;
    const int top = int(u32(tile.rows.first) / Config::kOutputWidth) * Config::kStrideY - x.top;
    const T* const origin = x.data + (tile.batch[0] * x.image_stride + i64(top) * x.line_stride +
                                      i64(first_channel) * x.channel_stride);
    Place places[kRounds];
    const T* sources[kRounds];
    AG_UNROLL
    for (int round = 0; round < kRounds; ++round) {
      const Place place = places[round] = place_of(group.item() + round * Config::kItems);
      const int channel = place.channel * (kAccess ? 1 : x.channel_stride);
      sources[round] =
          settled(origin + (place.line * x.line_stride + place.pixel * x.pixel_stride + channel));
    }

    // Calls visit(destination, source, whether that exists) if the work-item has a piece of this number.
    const auto for_piece = [&](int number, auto visit) AG_INLINE {
      const int round = number % kRounds, down = number / kRounds * kTogether;
      const Place place = places[round];
      const bool has_place = (round + 1) * Config::kItems <= kPlaces || place.exists;
      const bool has_line = down + kTogether <= kHeight || place.line + down < kHeight;
      if (number < kRounds * kSteps && has_place && has_line) {
        visit(at(place.line, kLeft + place.pixel, place.channel) + down * kLinePitch,
              sources[round] + down * x.line_stride,
              (u32(top + down + place.line) < u32(x.height)) & (place.channel < x.channels - first_channel));
      }
    };

    if constexpr (Config::kCopiesAhead) {
      AG_UNROLL
      for (int i = 0; i < kRounds * kSteps; ++i) {
        for_piece(i, [&](const T* to, const T* from, bool exists)
                         AG_INLINE { copy_ahead<kPiece * sizeof(T)>(const_cast<T*>(to), from, exists); });
      }
      meanwhile();
    } else {
      each_lane(count_to<ceil_div(kRounds * kSteps, Config::kBatch)>(), [&](int batch) AG_INLINE {
        Piece held[Config::kBatch];
        AG_UNROLL
        for (int i = 0; i < Config::kBatch; ++i) {
          held[i] = zeros<Word, kWords>();
          for_piece(batch * Config::kBatch + i, [&](const T*, const T* from, bool exists) AG_INLINE {
            if (exists) held[i] = read(from, x.channel_stride);
          });
        }
        if (batch == 0) meanwhile();
        AG_UNROLL
        for (int i = 0; i < Config::kBatch; ++i)
          for_piece(batch * Config::kBatch + i,
                    [&](const T* to, const T*, bool) AG_INLINE { write(to, held[i]); });
      });
    }
  }

  // Waits until the whole work-group has filled the patch.
  AG_DEVICE static void await(const Group& group) {
    if constexpr (Config::kCopiesAhead) await_copies();
    group.barrier();
  }

 private:
  struct Place {
    int line, pixel, channel;
    bool exists;
  };

  // Neighbouring work-items take pieces that are neighbours in the input.
  AG_DEVICE static Place place_of(u32 index) {
    constexpr u32 kPixels = kTogether * kCopied;
    const u32 place = least<u32>(index, kPlaces - 1);
    const u32 pixel = kAccess ? place / kAcross : place % kPixels,
              piece = kAccess ? place % kAcross : place / kPixels;
    return {int(kTogether > 1 ? pixel / kCopied : 0), int(pixel % kCopied), int(piece * kPiece),
            index < kPlaces};
  }

  AG_DEVICE static Piece read(const T* address, int step) {
    if constexpr (kAccess) {
      return load<kWords, kAccess * sizeof(T) / sizeof(Word)>(reinterpret_cast<const Word*>(address));
    } else {
      Piece piece;
      each_lane(count_to<kPiece>(), [&](int i) AG_INLINE { piece.set(i, load<1>(address + i * step)[0]); });
      return piece;
    }
  }

  AG_DEVICE static void write(const T* address, const Piece& piece) {
    constexpr int kAligned = least(kPiece, kPitch & -kPitch) * sizeof(T) / sizeof(Word);
    store<kAligned>(reinterpret_cast<Word*>(const_cast<T*>(address)), piece);
  }

  alignas(16) T values_[kHeight * kLinePitch];
};

}  // namespace anygemm::stencil
