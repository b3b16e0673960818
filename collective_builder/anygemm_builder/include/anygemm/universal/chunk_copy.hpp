// The copy policy that fills a ChunkStage.
#pragma once

#include "chunk_stage.hpp"
#include "staging.hpp"

namespace anygemm::universal {

// N adjacent elements of a line, packed as they were in memory. A GPU would wait for a load to unpack them.
template <class Operand, int N>
class PackedRun {
  using Element = typename Operand::Element;
  using Word = If<(N * sizeof(Element) < 4), u16, u32>;
  template <int kCount>
  using Words = Vec<Word, kCount * sizeof(Element) / sizeof(Word)>;

 public:
  // With kInside, the caller knows that the window has all of the elements.
  template <bool kInside>
  AG_DEVICE void load(const typename Operand::Window& window, int line, int offset) {
    constexpr int kAccess = least(N, Operand::kAccess);
    if constexpr (kAccess * sizeof(Element) >= sizeof(Word)) {
      constexpr int kWords = Words<kAccess>::kLanes;
      AG_UNROLL
      for (int i = 0; i < N / kAccess; ++i) {
        const auto rest = window.from(line, offset + i * kAccess);
        const Element* const data =
            kIsIndirect<Operand> ? pointer_to<Element, Group>(u64(rest.data)) : rest.data;
        if (kInside || rest.remaining(0, 0) >= kAccess) {
          splice(words_, i * kWords, anygemm::load<kWords, kWords>(reinterpret_cast<const Word*>(data)));
        } else {
          splice(words_, i * kWords, first_few<kWords>(data, rest.remaining(0, 0)));
        }
      }
    } else if constexpr (kInside) {
      words_ = __builtin_bit_cast(Words<N>, window.template load_inside<N>(line, offset));
    } else {
      words_ = __builtin_bit_cast(Words<N>, window.template load<N>(line, offset));
    }
  }

  // The elements, converted to T and packed into 32-bit words.
  template <class T>
  AG_DEVICE auto as() const {
    if constexpr (kSame<T, Element>) {
      return words_;
    } else {
      using Converted = Vec<u32, N * sizeof(T) / 4>;
      return __builtin_bit_cast(Converted, promote<T>(__builtin_bit_cast(Vec<Element, N>, words_)));
    }
  }

 private:
  // For the end of a line, which is rare. So the code is a short loop, which shifts the elements in from the
  // last.
  template <int kWords>
  AG_DEVICE static Vec<Word, kWords> first_few(const Element* elements, int count) {
    using Part = If<(sizeof(Element) < 4), Unsigned<Element>, u32>;
    Vec<Word, kWords> words = zeros<Word, kWords>();
    AG_NO_UNROLL
    for (int left = count * int(sizeof(Element) / sizeof(Part)); left > 0; --left) {
      u64 carried = reinterpret_cast<const Part*>(elements)[left - 1];
      AG_UNROLL
      for (int i = 0; i < kWords; ++i) {
        carried |= u64(words[i]) << 8 * sizeof(Part);
        words.set(i, carried);
        carried >>= 32;
      }
    }
    return words;
  }

  Words<N> words_;
};

// Codes are packed already. They are expanded on their way to the stage.
template <class Operand, int N>
  requires kExpands<typename Operand::Window>
class PackedRun<Operand, N> : public LoadedRun<Operand, N> {
 public:
  template <class T>
  AG_DEVICE auto as() const {
    return __builtin_bit_cast(Vec<u32, N * sizeof(T) / 4>, promote<T>(this->elements()));
  }
};

// Brings a slab of kRows rows through registers into a ChunkStage. Each work-item takes pieces of one chunk
// by a few rows. If the operand's lines run across the rows, it transposes them in its registers.
//
// Some instructions take a word of one row and a word of another in neighbouring registers. For those, kWoven
// makes the two chunks of rows 2n and 2n + 1 hold the words of both rows in turn.
template <class Config, class Operand, int kRows, class T, bool kWoven>
class ChunkCopy {
 public:
  using Stage = ChunkStage<T, kRows, Config::kTileK>;

  AG_DEVICE explicit ChunkCopy(const Group& group)
      : item_(group.item()), own_offset_(Stage::offset(row_of(item_), k_of(item_))) {}

  AG_DEVICE void fetch(const typename Operand::Window& window) {
    if (!kIsIndirect<Operand> && window.lines * window.length == kRows * Config::kTileK) {
      load<true>(window);
    } else {
      load<false>(window);
    }
  }

  AG_DEVICE void commit(Stage& stage) const {
    if (!takes_part()) return;
    const u32 own = afresh(own_offset_);
    AG_UNROLL
    for (int i = 0; i < kPiecesPerItem; ++i) {
      const u32 piece = i * Config::kItems;
      AG_UNROLL
      for (int row = 0; row < kPieceRows; ++row) {
        char* const place = stage.bytes + Stage::offset(own, row_of(piece) + row, k_of(piece));
        if constexpr (kWoven) {
          store<4>(reinterpret_cast<u32*>(place), woven(held_[i], row));
        } else {
          store<kWords>(reinterpret_cast<u32*>(place), words_of(held_[i], row));
        }
      }
    }
  }

 private:
  static constexpr bool kAlongK = Operand::kAlongK;
  static constexpr int kChunk = Stage::kChunk, kChunks = Stage::kChunks;
  // Across the rows, a load takes at least a word, and as much more as leaves every work-item a piece. If
  // some would still have none, each chunk is split between several.
  static constexpr int kChunksPerItem = kRows * kChunks / Config::kItems;
  static constexpr int kLeastRows = ceil_div<int>(4, least(sizeof(T), sizeof(typename Operand::Element)));
  static constexpr int kRowsAcross = greatest(kLeastRows, least(least(8, kChunk), kChunksPerItem));
  static constexpr int kPieceRows = greatest(kWoven ? 2 : 1, kAlongK ? 1 : kRowsAcross);
  static constexpr int kDown = kRows / kPieceRows;
  static constexpr int kSplit =
      kAlongK || kWoven ? 1 : greatest(1, least(least(4, kChunk), Config::kItems / (kDown * kChunks)));
  static constexpr int kPieceDepth = kChunk / kSplit, kWords = 4 / kSplit;  // of one row of a piece
  static constexpr int kPieces = kDown * kChunks * kSplit, kPiecesPerItem = ceil_div(kPieces, Config::kItems);
  static constexpr int kLines = kAlongK ? kPieceRows : kPieceDepth;

  using Piece = PackedRun<Operand, kAlongK ? kChunk : kPieceRows>[kLines];

  // Neighbouring pieces are parts of one chunk, or neighbours in the operand's memory.
  AG_DEVICE static constexpr u32 row_of(u32 piece) {
    return (kAlongK ? piece / kChunks : piece / kSplit % kDown) * kPieceRows;
  }
  AG_DEVICE static constexpr u32 k_of(u32 piece) {
    return kAlongK ? piece % kChunks * kChunk
                   : piece / (kSplit * kDown) * kChunk + piece % kSplit * kPieceDepth;
  }

  AG_DEVICE bool takes_part() const { return kPieces >= Config::kItems || item_ < kPieces; }

  template <bool kInside>
  AG_DEVICE void load(const typename Operand::Window& window) {
    if (!takes_part()) return;
    AG_ASSUME(item_ < Config::kItems);
    const int row = row_of(item_), k = k_of(item_);
    if constexpr (kIsIndirect<Operand> || kExpands<typename Operand::Window>) {
      load<kInside>(window, row, k);
    } else {
      // The distances from a work-item's first address are the same for all, so they take none of its
      // registers.
      const int line = kAlongK ? row : k, offset = kAlongK ? k : row;
      auto own = window.from(line, offset);
      own.data =
          window.data + afresh(line * window.pitch + (Operand::kAccess ? offset : offset * window.step));
      load<kInside>(own, 0, 0);
    }
  }

  template <bool kInside>
  AG_DEVICE void load(const typename Operand::Window& window, int first_row, int first_k) {
    AG_UNROLL
    for (int i = 0; i < kPiecesPerItem; ++i) {
      const int row = first_row + row_of(i * Config::kItems), k = first_k + k_of(i * Config::kItems);
      AG_UNROLL
      for (int line = 0; line < kLines; ++line)
        held_[i][line].template load<kInside>(window, (kAlongK ? row : k) + line, kAlongK ? k : row);
    }
  }

  AG_DEVICE static Vec<u32, kWords> words_of(const Piece& piece, int row) {
    if constexpr (kAlongK) {
      return piece[row].template as<T>();
    } else {
      // An element is moved in parts of at most a word.
      constexpr int kBits = least<int>(32, 8 * sizeof(T)), kParts = 8 * sizeof(T) / kBits;
      constexpr u32 kMask = ~0u >> (32 - kBits);
      Vec<u32, kWords> words = zeros<u32, kWords>();
      AG_UNROLL
      for (int part = 0; part < kPieceDepth * kParts; ++part) {
        const int from = (row * kParts + part % kParts) * kBits, to = part * kBits;
        const u32 bits = (piece[part / kParts].template as<T>()[from / 32] >> from % 32) & kMask;
        words.set(to / 32, words[to / 32] | bits << to % 32);
      }
      return words;
    }
  }

  AG_DEVICE static Vec<u32, 4> woven(const Piece& piece, int row) {
    const Vec<u32, 2> even = slice<2>(words_of(piece, row & ~1), row % 2 * 2),
                      odd = slice<2>(words_of(piece, row | 1), row % 2 * 2);
    constexpr bool kDoubles = sizeof(T) == 8;
    Vec<u32, 4> chunk;
    AG_UNROLL
    for (int i = 0; i < 2; ++i)
      chunk.set(kDoubles ? i : 2 * i, even[i]), chunk.set(kDoubles ? 2 + i : 2 * i + 1, odd[i]);
    return chunk;
  }

  u32 item_, own_offset_;
  Piece held_[kPiecesPerItem];
};

}  // namespace anygemm::universal
