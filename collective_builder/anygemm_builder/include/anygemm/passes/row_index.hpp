// An index of the products' rows in the workspace, sorted by where they are added. `sort_rows.hpp` builds it,
// and `add_rows.hpp` reads it. Each entry has a key, which names a destination, and a source, which names a
// row of a product. Entries with one key stay in the order of the rows, which is the order of the additions.
#pragma once

#include "../operands/listed.hpp"
#include "../sinks/scatter.hpp"

namespace anygemm {

// The key of skipped rows and of spare entries, which sorts last. Adding 1 to it does not overflow.
template <class Key>
constexpr Key kNowhere = kHighest<Key> - 1;

template <class Key_, class Source_>
struct RowIndex {
  using Key = Key_;
  using Source = Source_;

  Key* keys;
  Source* sources;
  i64 count;
};

// A wave of the stacked form. A source is the number of a row within the wave.
template <class Ends>
struct StackedRows {
  using Source = u32;

  Ends ends;
  i64 groups, first_row, count, n;

  // How many of the rows belong to a group. The whole work-group calls this, with a slot for each work-item.
  template <int kItems>
  AG_DEVICE u32 in_use(const Group& group, u32* slots) const {
    i64 end = first_row;
    for (i64 each = group.item(); each < groups; each += kItems)
      end = greatest<i64>(end, ends.first.data[each * ends.first.pitch]);
    slots[group.item()] = least(end - first_row, count);
    group.barrier();
    u32 most = 0;
    AG_UNROLL_BY_8
    for (int item = 0; item < int(least<i64>(groups, kItems)); ++item) most = greatest(most, slots[item]);
    group.barrier();
    return most;
  }

  template <int N>
  AG_DEVICE void find(const u32 (&positions)[N], Source (&sources)[N]) const {
    AG_UNROLL
    for (int i = 0; i < N; ++i) sources[i] = positions[i];
  }

  AG_DEVICE Tile<1> tile(Source source) const { return {{0}, 0, 0, {first_row + source, 1}, {0, int(n)}}; }
};

// A wave of the list form. A source is a row of a group, or a piece of it if the row is far wider than most.
struct ListedRows {
  struct alignas(16) Source {
    i32 group, row, col, cols;
  };

  // A block is some consecutive rows of a group, over the columns of one piece.
  const Source* tops;  // the first row of each block
  const u32* starts;   // how many rows the blocks before it have
  i64 blocks, count;

  template <int kItems>
  AG_DEVICE u32 in_use(const Group&, u32*) const {
    return count;
  }

  // The binary searches keep step, so that their loads are in flight together.
  template <int N>
  AG_DEVICE void find(const u32 (&positions)[N], Source (&sources)[N]) const {
    u32 found[N] = {};
    for (u32 left = blocks; left > 1; left -= left / 2) {
      AG_UNROLL
      for (int i = 0; i < N; ++i) found[i] += starts[found[i] + left / 2] <= positions[i] ? left / 2 : 0;
    }
    AG_UNROLL
    for (int i = 0; i < N; ++i) {
      sources[i] = tops[found[i]];
      sources[i].row += positions[i] - starts[found[i]];
    }
  }

  AG_DEVICE Tile<1> tile(const Source& source) const {
    return {{source.group}, source.group, 0, {source.row, 1}, {source.col, source.cols}};
  }
};

// Where all groups add to one array, a key is the destination's row, followed by the number of the piece.
struct alignas(8) KeysByRow {
  i32 piece_bits, width_bits;  // a row has at most 2^piece_bits pieces, of 2^width_bits columns

  template <class To>
  AG_DEVICE u64 key(const To& window, i64 row) const {
    return (u64(row) << piece_bits) + (window.cols.first >> width_bits);
  }

  // From the piece's first column to the end of the row.
  template <class T, int kAccess>
  AG_DEVICE Window<T, kAccess> destination(const Matrix<T, kAccess>& out, u64 key) const {
    const int col = (u32(key) & (1u << piece_bits) - 1) << width_bits;
    return out.window({i64(key >> piece_bits), 1}, {col, int(least<i64>(out.length, kHighest<i32>)) - col});
  }
};

// Where each group names its own array, some may be the same one. The key is then the destination's address.
struct KeysByAddress {
  i64 unused;

  template <class To>
  AG_DEVICE u64 key(const To& window, i64 row) const {
    return reinterpret_cast<u64>(window.to.window({greatest<i64>(row, 0)}, window.cols).data);
  }

  // The pointer is derived from the array's, as NVRTC 13.0 never finishes if a key itself becomes one.
  template <class T, int kAccess>
  AG_DEVICE Window<T, kAccess> destination(const Matrix<T, kAccess>& out, int col, u64 key) const {
    const i64 offset = i64(key - reinterpret_cast<u64>(out.data)) / i64(sizeof(T));
    return {out.data + offset, 0, out.step, 1, int(least<i64>(out.length, kHighest<i32>)) - col};
  }
};

}  // namespace anygemm
