// The pass that takes finished products from the workspace to their destinations, with the same bits on every
// run. Each element of the result has one owner: a work-group by its row, and a work-item by its column.
// Every work-group looks at all the products' rows in order, and takes its own.
#pragma once

#include "scatter.hpp"
#include "schedulers.hpp"

namespace anygemm {

template <class Config>
struct PlaceMainloop {
  static constexpr int kItems = Config::kItems, kLanes = Config::kLanes;
  static constexpr int kLooked = 8;  // rows that a work-item looks at in one go: a byte of flags

  struct Shared {
    alignas(16) u8 owned[greatest(kItems, 8)];
  };

  template <class Params, class Scheduler, class Sink>
  AG_DEVICE static void run(const Params& params, const Group& group, Shared& shared, Scheduler&, Sink&) {
    for (Scheduler all(params, Alone{group}); !all.done(); all.advance()) {
      const auto tile = all.tile();
      const auto from = params.source.window(tile);
      const auto to = params.out0.window(tile);
      const auto owns = [&](int row) AG_INLINE {
        const i64 destination = to.destination(row);
        return destination != kSkipped &&
               owner(destination >= 0 ? destination : tile.rows.first + row, group.count()) == group.id();
      };
      const auto place = [&](int row) AG_INLINE {
        place_row<decltype(params.out0)::kScattersColumns>(from.line(row), to.line(row), group.item());
      };

      if constexpr (kItems == 1) {
        for (int row = 0; row < tile.rows.count; ++row) {
          if (owns(row)) place(row);
        }
      } else {
        for (int first = 0; first < tile.rows.count; first += kItems * kLooked) {
          u32 flags = 0;
          AG_UNROLL
          for (int i = 0; i < kLooked; ++i) flags |= owns(first + group.item() * kLooked + i) << i;
          shared.owned[group.item()] = flags;
          group.barrier();
          each_owned(shared, [&](int row) AG_INLINE { place(first + row); });
          group.barrier();
        }
      }
    }
  }

 private:
  struct Alone {
    const Group& group;

    AG_DEVICE u32 id() const { return 0; }
    AG_DEVICE u32 count() const { return 1; }
    AG_DEVICE void await_inputs() const { group.await_inputs(); }
  };

  // Scrambled, so that rows at a regular stride are spread too. A CPU's cores keep out of each other's cache
  // lines by taking runs of rows.
  AG_DEVICE static u32 owner(i64 row, u32 owners) {
    return u64(u32(row / (kItems == 1 ? 8 : 1)) * 2654435769u) * owners >> 32;
  }

  // From the exponent of that bit as a float.
  AG_DEVICE static int lowest_bit(u64 flags) {
    return (__builtin_bit_cast(u32, f32(flags & -flags)) >> 23) - 127;
  }

  template <class Visit>
  AG_DEVICE static void each_owned(const Shared& shared, Visit visit) {
    AG_NO_UNROLL
    for (int first = 0; first < kItems; first += 8) {
      u64 flags = __builtin_bit_cast(u64, load<8, 8>(shared.owned + first));
      if (kItems < 8) flags &= (u64(1) << kItems % 8 * kLooked) - 1;
      AG_NO_UNROLL
      for (; flags; flags &= flags - 1) visit(first * kLooked + lowest_bit(flags));
    }
  }

  template <bool kScattersColumns, class From, class To>
  AG_DEVICE static void place_row(const From& from, const To& to, u32 item) {
    if constexpr (kScattersColumns) {
      AG_NO_UNROLL
      for (int col = 0; col < from.length; ++col) {
        if (kItems == 1 || u32(to.column(to.first + col)) % kItems == item)
          to.store(0, col, from.template load<1>(0, col));
      }
    } else {
      // The workspace's rows are padded to whole vectors.
      for (int col = item * kLanes; col < from.length; col += kItems * kLanes)
        to.store(0, col, from.template load_inside<kLanes>(0, col));
    }
  }
};

}  // namespace anygemm
