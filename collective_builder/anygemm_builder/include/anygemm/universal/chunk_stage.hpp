// The stage of the matrix atom, and the copy that fills it. Elements stay in the type that is multiplied. A
// chunk is 16 bytes of one row, which are neighbours along K.
#pragma once

#include "mainloop.hpp"

namespace anygemm::universal {

// A number is taken bit by bit, and each bit that is set brings in its step.
template <int... kSteps>
struct Steps {
  static constexpr int kCount = 1 << sizeof...(kSteps);

  // The exclusive or of those steps. If they are different powers of two, that is also their sum.
  AG_DEVICE static constexpr u32 at(u32 number) {
    u32 found = 0;
    ((found ^= (number & 1) * kSteps, number >>= 1), ...);
    return found;
  }
};

// The same number, but what is worked out from it is not moved out of a loop. A compiler would otherwise keep
// dozens of addresses in registers, each of which takes one instruction to work out again.
template <class Number>
AG_DEVICE Number afresh(Number number) {
  if constexpr (requires { native_opaque(Vec<Number, 1>(number)); })
    return native_opaque(Vec<Number, 1>(number));
  return number;
}

// Work-group memory serves 128 bytes at once, so eight lanes that each move a chunk must find them at eight
// different places in those. To that end the order of each eight rows is shuffled, by the higher bits of the
// row and by the chunk. The shuffle serves all of these:
//   eight chunks of one row; four chunks of two rows that are 1, 2 or 4 apart;
//   one chunk of eight rows that are 1, 2, 4 or 8 apart;
//   and for AMD's reads, four rows that are 1 or 4 apart, with the next four rows of the next chunk.
template <class T, int kRows, int kDepth>
struct ChunkStage {
  static constexpr int kChunk = 16 / sizeof(T), kChunks = kDepth / kChunk;

  alignas(16) char bytes[kRows * kChunks * 16];

  AG_DEVICE static constexpr u32 offset(u32 row, u32 k) {
    const u32 chunk = k / kChunk, flips = Steps<3, 1, 4>::at(row / 8) ^ Steps<3, 6, 1>::at(chunk);
    return (chunk * kRows + (row ^ flips)) * 16 + k % kChunk * sizeof(T);
  }

  // The offset of a place that is a constant (row, k) away from a lane's own. The two must have no bit of the
  // row or of k in common. Most of the constant then goes into the instruction, and takes no register.
  AG_DEVICE static constexpr u32 offset(u32 own_offset, u32 row, u32 k) {
    constexpr u32 kShuffled = 7 * 16;
    return (own_offset ^ (offset(row, k) & kShuffled)) + (offset(row, k) & ~kShuffled);
  }
};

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
        if (kInside || rest.remaining(0, 0) >= kAccess) {
          splice(words_, i * kWords, anygemm::load<kWords, kWords>(reinterpret_cast<const Word*>(rest.data)));
        } else {
          splice(words_, i * kWords, first_few<kWords>(rest.data, rest.remaining(0, 0)));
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
        store<4>(reinterpret_cast<u32*>(place), kWoven ? woven(held_[i], row) : chunk_of(held_[i], row));
      }
    }
  }

 private:
  static constexpr bool kAlongK = Operand::kAlongK;
  static constexpr int kChunk = Stage::kChunk, kChunks = Stage::kChunks;
  // Across the rows, a load takes at least a word, and as much more as leaves every work-item a piece.
  static constexpr int kLeastRows = ceil_div<int>(4, sizeof(typename Operand::Element));
  static constexpr int kPieceRows =
      greatest(1 + kWoven,
               kAlongK ? 1 : greatest(kLeastRows, least(least(8, kChunk), kRows* kChunks / Config::kItems)));
  static constexpr int kDown = kRows / kPieceRows, kPieces = kDown * kChunks;
  static constexpr int kPiecesPerItem = ceil_div(kPieces, Config::kItems),
                       kLines = kAlongK ? kPieceRows : kChunk;

  using Piece = PackedRun<Operand, kAlongK ? kChunk : kPieceRows>[kLines];

  // Neighbouring pieces are neighbours in the operand's memory.
  AG_DEVICE static constexpr u32 row_of(u32 piece) {
    return (kAlongK ? piece / kChunks : piece % kDown) * kPieceRows;
  }
  AG_DEVICE static constexpr u32 k_of(u32 piece) {
    return (kAlongK ? piece % kChunks : piece / kDown) * kChunk;
  }

  AG_DEVICE bool takes_part() const { return kPieces >= Config::kItems || item_ < kPieces; }

  template <bool kInside>
  AG_DEVICE void load(const typename Operand::Window& window) {
    if (!takes_part()) return;
    AG_ASSUME(item_ < Config::kItems);
    const int row = row_of(item_), k = k_of(item_);
    if constexpr (kIsIndirect<Operand>) {
      load<kInside>(window, row, k);
    } else {  // the distances from a work-item's first address are the same for all, and take none of its
              // registers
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

  AG_DEVICE static Vec<u32, 4> chunk_of(const Piece& piece, int row) {
    if constexpr (kAlongK) {
      return piece[row].template as<T>();
    } else {
      // An element is moved in parts of at most a word.
      constexpr int kBits = least<int>(32, 8 * sizeof(T)), kParts = 8 * sizeof(T) / kBits;
      Vec<u32, 4> chunk = zeros<u32, 4>();
      AG_UNROLL
      for (int part = 0; part < kChunk * kParts; ++part) {
        const int from = (row * kParts + part % kParts) * kBits, to = part * kBits;
        const u32 bits = piece[part / kParts].template as<T>()[from / 32] >> from % 32 & ~0u >> (32 - kBits);
        chunk.set(to / 32, chunk[to / 32] | bits << to % 32);
      }
      return chunk;
    }
  }

  AG_DEVICE static Vec<u32, 4> woven(const Piece& piece, int row) {
    const Vec<u32, 2> even = slice<2>(chunk_of(piece, row & ~1), row % 2 * 2),
                      odd = slice<2>(chunk_of(piece, row | 1), row % 2 * 2);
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
