// The stage of the matrix atom. Elements stay in the type that is multiplied. A chunk is 16 bytes of one row,
// which are neighbours along K.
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

// Returns the number, but stops the compiler from moving what is worked out from it out of a loop. It would
// otherwise keep dozens of addresses in registers, each of which takes one instruction to work out again.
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

}  // namespace anygemm::universal
