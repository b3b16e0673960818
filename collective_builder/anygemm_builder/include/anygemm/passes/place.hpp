// The pass that takes finished products from the workspace to their destinations, with the same bits on every
// run. Each element of the result has one owner: a work-group by its row, and a work-item by its column.
// Every work-group looks at all the products' rows in order, and takes its own.
#pragma once

#include "../sinks/scatter.hpp"

namespace anygemm {

template <class Config>
struct PlaceMainloop {
  static constexpr int kItems = Config::kItems, kLanes = Config::kLanes;
  // Looking a row up is a chain of loads, so the rows are cut into strips and many are looked at together,
  // however small the groups are. A team has a strip, and each member a byte of flags for its share.
  static constexpr int kLooked = 8, kTeam = least(kItems, 8), kStrips = kItems / kTeam;
  static constexpr int kStripRows = kTeam * kLooked;

  struct Shared {
    alignas(8) u8 owned[kStrips * 8];
    Tile<1> strips[kStrips];
  };

  template <class Params, class Scheduler, class Sink>
  AG_DEVICE static void run(const Params& params, const Group& group, Shared& shared, Scheduler&, Sink&) {
    Scheduler all(params, Alone{group});
    if constexpr (kItems == 1) {
      for (; !all.done() && !stopped<Config>(group); all.advance()) {
        const auto from = params.source.window(all.tile());
        const auto to = params.out0.window(all.tile());
        for (int row = 0; row < to.rows.count; ++row) {
          if (owns(group, to, row)) place_row<Params>(from.line(row), to.line(row), 0);
        }
      }
    } else {
      const u32 team = group.item() / kTeam, member = group.item() % kTeam;
      for (Tile<1> rest{}; rest.rows.count > 0 || !all.done();) {
        const Tile<1> strip = deal_strips(all, rest, team);
        const auto to = params.out0.window(strip);
        u32 flags = 0;
        if (const int last = strip.rows.count - 1; last >= 0) {
          // The last row stands in for those after it, so that no branch keeps the loads apart.
          AG_UNROLL
          for (int i = 0, row = member * kLooked; i < kLooked; ++i, ++row)
            flags |= (owns(group, to, least(row, last)) & (row <= last)) << i;
        }
        shared.owned[group.item()] = flags;
        if (member == 0) shared.strips[team] = strip;
        group.barrier();
        place_owned(params, shared, group.item());
        group.barrier();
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

  // Takes a strip for each team, from the rest of a tile and then from those that follow, and returns one.
  // Once the rows have run out, strips are empty.
  template <class Scheduler>
  AG_DEVICE static Tile<1> deal_strips(Scheduler& all, Tile<1>& rest, int team) {
    Tile<1> kept{};
    AG_NO_UNROLL
    for (int dealt = 0; dealt < kStrips && (rest.rows.count > 0 || !all.done());) {
      if (rest.rows.count <= 0) rest = all.tile(), all.advance();
      if (team >= dealt) kept = rest, drop_strips(kept, team - dealt);
      const int strips = least(kStrips - dealt, (rest.rows.count + kStripRows - 1) / kStripRows);
      drop_strips(rest, strips);
      dealt += strips;
    }
    return kept;
  }

  AG_DEVICE static void drop_strips(Tile<1>& tile, int strips) {
    tile.rows = {tile.rows.first + strips * kStripRows, tile.rows.count - strips * kStripRows};
  }

  // Scrambled, so that rows at a regular stride are spread too. A CPU's cores keep out of each other's cache
  // lines by taking runs of rows.
  template <class To>
  AG_DEVICE static bool owns(const Group& group, const To& to, int row) {
    const i64 destination = to.destination(row);
    const u32 key = (destination >= 0 ? destination : to.rows.first + row) / (kItems == 1 ? 8 : 1);
    return destination != kSkipped && u64(key * 2654435769u) * group.count() >> 32 == group.id();
  }

  // In rising order. The lowest bit's position is its exponent as a float.
  template <class Visit>
  AG_DEVICE static void each_bit(u64 flags, Visit visit) {
    AG_NO_UNROLL
    for (; flags; flags &= flags - 1) visit((__builtin_bit_cast(i32, f32(flags & -flags)) >> 23) - 127);
  }

  template <class Params>
  AG_DEVICE static void place_owned(const Params& params, const Shared& shared, u32 item) {
    AG_NO_UNROLL
    for (int team = 0; team < kStrips; ++team) {
      const u64 flags = __builtin_bit_cast(u64, load<8, 8>(shared.owned + team * 8));
      const Tile<1>& strip = shared.strips[team];
      each_bit(flags & ~u64(0) >> (64 - kStripRows), [&](int row) AG_INLINE {
        place_row<Params>(params.source.window(strip).line(row), params.out0.window(strip).line(row), item);
      });
    }
  }

  template <class Params, class From, class To>
  AG_DEVICE static void place_row(const From& from, const To& to, u32 item) {
    const auto place = [&](int col) AG_INLINE { to.store(0, col, from.template load<1>(0, col)); };
    if constexpr (!decltype(Params::out0)::kScattersColumns) {
      // The workspace's rows are padded to whole vectors.
      for (int col = item * kLanes; col < from.length; col += kItems * kLanes)
        to.store(0, col, from.template load_inside<kLanes>(0, col));
    } else if constexpr (kItems == 1) {
      for (int col = 0; col < from.length; ++col) place(col);
    } else {
      // Each finds its own columns first, so that the work-items wait for memory together and not in turn.
      for (int first = 0; first < from.length; first += 64) {
        u64 flags = 0;
        for (int i = 0; i < least(64, from.length - first); ++i)
          flags |= u64(u32(to.column(to.first + first + i)) % kItems == item) << i;
        each_bit(flags, [&](int i) AG_INLINE { place(first + i); });
      }
    }
  }
};

}  // namespace anygemm
