// The tensor that a list of quantised matrices becomes.
#pragma once

#include "../operands/listed.hpp"
#include "tensor.hpp"

namespace anygemm {

// A quantised matrix of its own for each group, from a table in memory.
template <class Encoding, bool kTurned>
struct ListedQuantizedTensor {
  using Element = f32;
  using Window = QuantizedWindow<Encoding, kTurned>;
  using Lines = typename QuantizedTensor<Encoding, kTurned, 1>::Lines;
  static constexpr int kAccess = 0;

  struct Entry {
    u64 address;
    i64 padded_rows, length, words, blocks, codes_at, scales_at, zeros_at, offsets_at, places_at;
  };

  const Entry* entries;

  // It does without pointer_to, as NVRTC 13.0 then never finishes a kernel that expands the codes.
  AG_DEVICE Lines matrix(const Tile<1>& tile) const {
    const Entry& entry = entries[tile.batch[0]];
    return {{reinterpret_cast<u8*>(entry.address), entry.padded_rows, entry.length, entry.words, entry.blocks,
             entry.codes_at, entry.scales_at, entry.zeros_at, entry.offsets_at, entry.places_at}};
  }
};

}  // namespace anygemm
