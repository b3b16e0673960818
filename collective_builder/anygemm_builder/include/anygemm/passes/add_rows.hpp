// The pass that adds the products' rows to their destinations, in the order of a `RowIndex`.
//
// A work-group owns the keys that first appear in its span of the index, over a strip of columns. It takes
// their entries in rounds. In a round each team loads kDepth rows at once, with 16 bytes of each for every
// member, and starts a sum at every new key. Rows that belong to an earlier team's sum are handed to that
// team through work-group memory. So however the keys fall, all work-items load, and only the additions wait
// for each other.
#pragma once

#include "row_index.hpp"

namespace anygemm {

template <class Config, class Params>
class RowAdder {
  using Out = decltype(Params::out0);
  using T = typename Out::Element;
  using Key = typename decltype(Params::index)::Key;
  using Source = typename decltype(Params::index)::Source;
  static constexpr int kItems = Config::kItems, kTeam = Config::kTeam, kTeams = kItems / kTeam;
  static constexpr int kDepth = Config::kDepth, kRound = kTeams * kDepth, kLanes = 16 / sizeof(T);
  using Values = Vec<T, kLanes>;
  // Values as they lie in memory. To take short ones apart, a GPU would have to wait for their load.
  using Words = Packet<u32, 4>;

 public:
  struct Shared {
    Words handed[kDepth][kItems];
    Words carried[kTeam];  // from one round to the next
    Key first_keys[kTeams];
    u8 handed_reach[kItems], carried_reach[kTeam];
  };

  AG_DEVICE RowAdder(const Params& params, const Group& group, Shared& shared, const Tile<1>& tile)
      : params_(params),
        group_(group),
        shared_(shared),
        team_(group.item() / kTeam),
        member_(group.item() % kTeam),
        col_(tile.cols.first + member_ * kLanes),
        out_(params.out0.tensor.matrix({})),
        round_(tile.rows.first),
        lowest_(round_ ? params.index.keys[round_ - 1] + 1 : 0),
        highest_(least<Key>(params.index.keys[round_ + tile.rows.count - 1], kNowhere<Key> - 1)) {}

  AG_DEVICE void run() {
    Batch batch = fetch();
    if (lowest_ > highest_) return;
    for (bool goes_on = true; goes_on;) {
      const Key next_key = key_at(round_ + kRound);
      Sum sum = add_own(batch);
      goes_on = next_key <= highest_;
      round_ += kRound;
      if (goes_on) batch = fetch();  // in flight during the additions
      if (sum.key == kNowhere<Key>) continue;
      add_handed(sum);
      if (sum.key == next_key) {
        shared_.carried[member_] = sum.values, shared_.carried_reach[member_] = sum.reach;
      } else {
        write(sum);
      }
    }
  }

 private:
  // One work-item's share of a round.
  struct Batch {
    Key before, keys[kDepth];
    Words rows[kDepth];
    int reaches[kDepth];  // 0 for another work-group's entry
  };

  // The sum that a team is working on. Its key is kNowhere if there is none.
  struct Sum {
    Words values;
    int reach;  // how many lanes any row has reached, as a list's rows differ in length
    Key key;
    u32 entry;  // any one that has this key
  };

  AG_DEVICE Key key_at(u32 entry) const {
    return entry < params_.index.count ? params_.index.keys[entry] : kNowhere<Key>;
  }

  AG_DEVICE bool owns(Key key) const { return (key >= lowest_) & (key <= highest_); }

  // The index is a whole number of batches long. The last stands in for those after it, with no key.
  AG_DEVICE Batch fetch() const {
    const u32 wanted = round_ + team_ * kDepth, first = least<u32>(wanted, params_.index.count - kDepth);
    const auto keys = load<kDepth, 16 / sizeof(Key)>(params_.index.keys + first);
    constexpr int kInPacket = 16 / sizeof(Source);
    const auto* const sources =
        reinterpret_cast<const Packet<Source, kInPacket>*>(params_.index.sources + first);
    Batch batch;
    batch.before = first ? params_.index.keys[first - 1] : kNowhere<Key>;
    const Words* addresses[kDepth];
    AG_UNROLL
    for (int i = 0; i < kDepth; ++i) {
      const auto packet = sources[i / kInPacket];
      const auto row = params_.source.window(params_.rows.tile(packet.elements[i % kInPacket]));
      batch.keys[i] = first == wanted ? keys[i] : kNowhere<Key>;
      batch.reaches[i] = owns(batch.keys[i]) ? greatest(0, least(row.length - col_, kLanes)) : 0;
      addresses[i] = reinterpret_cast<const Words*>(row.address(0, col_));
    }
    // The workspace's rows are padded to whole vectors.
    AG_UNROLL
    for (int i = 0; i < kDepth; ++i) batch.rows[i] = batch.reaches[i] ? *addresses[i] : nothing();
    return batch;
  }

  // Adds up the sums that start in this batch, hands over the rows before them, and returns the last sum.
  AG_DEVICE Sum add_own(const Batch& batch) {
    const u32 first = round_ + team_ * kDepth;
    bool starts[kDepth];
    Words initial[kDepth];
    AG_UNROLL
    for (int i = 0; i < kDepth; ++i) {
      starts[i] = owns(batch.keys[i]) & (batch.keys[i] != (i ? batch.keys[i - 1] : batch.before));
      initial[i] = starts[i] ? read(destination(batch.keys[i], first + i)) : nothing();
    }
    group_.barrier();  // the last round is done with the work-group's memory

    const bool continues = owns(batch.keys[0]) & !starts[0];
    Sum sum{nothing(), 0, kNowhere<Key>, first};
    if (continues && team_ == 0)
      sum = {shared_.carried[member_], shared_.carried_reach[member_], batch.keys[0], first};
    int handed_reach = 0;
    AG_UNROLL
    for (int i = 0; i < kDepth; ++i) {
      if (starts[i]) {
        if (sum.key != kNowhere<Key>) write(sum);
        sum.values = initial[i], sum.reach = 0, sum.key = batch.keys[i], sum.entry = first + i;
      }
      const Words row = trimmed(batch.rows[i], batch.reaches[i]);
      const bool is_own = sum.key != kNowhere<Key>;
      sum.values = add(sum.values, row), sum.reach = greatest(sum.reach, batch.reaches[i]);
      if (continues) shared_.handed[i][group_.item()] = is_own ? nothing() : row;
      if (!is_own) handed_reach = sum.reach;
    }
    shared_.handed_reach[group_.item()] = handed_reach;
    if (member_ == 0) shared_.first_keys[team_] = batch.keys[0];
    group_.barrier();
    return sum;
  }

  // The teams that handed rows over are counted first, so that the loads can run a team ahead of the
  // additions.
  AG_DEVICE void add_handed(Sum& sum) const {
    int last = team_;
    AG_UNROLL
    for (int step = kTeams / 2; step; step /= 2) {
      const int further = least(last + step, kTeams - 1);
      if (shared_.first_keys[further] <= sum.key) last = further;
    }
    if (last == team_) return;
    Words rows[kDepth];
    int item = group_.item() + kTeam;
    AG_UNROLL
    for (int i = 0; i < kDepth; ++i) rows[i] = shared_.handed[i][item];
    AG_NO_UNROLL
    for (int left = last - team_; left > 0; --left) {
      sum.reach = greatest<int>(sum.reach, shared_.handed_reach[item]);
      item += left > 1 ? kTeam : 0;
      AG_UNROLL
      for (int i = 0; i < kDepth; ++i)
        sum.values = add(sum.values, rows[i]), rows[i] = shared_.handed[i][item];
    }
  }

  // From this work-item's column to the end of the destination's row.
  AG_DEVICE Window<T, Out::kAccess> destination(Key key, u32 entry) const {
    if constexpr (kSame<decltype(Params::keying), KeysByRow>) {
      return params_.keying.destination(out_, key).from(0, col_);
    } else {
      const Tile<1> row = params_.rows.tile(params_.index.sources[entry]);
      return params_.keying.destination(params_.out0.tensor.matrix(row), row.cols.first, key).from(0, col_);
    }
  }

  AG_DEVICE static Words read(const Window<T, Out::kAccess>& line) {
    if (Out::kAccess == kLanes && line.length >= kLanes) return *reinterpret_cast<const Words*>(line.data);
    return packed(line.template gather<kLanes>(0, 0));
  }

  AG_DEVICE void write(const Sum& sum) const {
    auto line = destination(sum.key, sum.entry);
    line.length = sum.reach;
    line.store(0, 0, unpacked(sum.values));
  }

  AG_DEVICE static Words add(const Words& sum, const Words& row) {
    return packed(rounded_sum(unpacked(sum), unpacked(row)));
  }

  // What changes no sum. For floats that is -0, as adding +0 would turn a -0 into +0.
  AG_DEVICE static Words nothing() {
    if constexpr (kIsNarrowFloat<T>) {
      return packed(Values(kSignBit<T>));
    } else if constexpr (kIsFloat<T> || kIsComplex<T>) {
      return packed(-zeros<T, kLanes>());
    } else {
      return {};
    }
  }

  AG_DEVICE static Words trimmed(const Words& row, int reach) {
    if (reach == 0 || reach == kLanes) return row;
    Values values = unpacked(row);
    AG_UNROLL
    for (int i = 1; i < kLanes; ++i) values.set(i, i < reach ? values[i] : unpacked(nothing())[i]);
    return packed(values);
  }

  AG_DEVICE static Values unpacked(const Words& words) {
    const auto packet = __builtin_bit_cast(Packet<T, kLanes>, words);
    Values values;
    each_lane(count_to<kLanes>(), [&](int i) AG_INLINE { values.set(i, packet.elements[i]); });
    return values;
  }

  AG_DEVICE static Words packed(const Values& values) {
    Packet<T, kLanes> packet;
    each_lane(count_to<kLanes>(), [&](int i) AG_INLINE { packet.elements[i] = values[i]; });
    return __builtin_bit_cast(Words, packet);
  }

  const Params& params_;
  const Group& group_;
  Shared& shared_;
  const int team_, member_, col_;
  const Matrix<T, Out::kAccess> out_;  // the first group's
  u32 round_;                          // its first entry
  const Key lowest_, highest_;
};

template <class Config, class Params>
struct AddMainloop {
  using Shared = typename RowAdder<Config, Params>::Shared;

  template <class Scheduler, class Sink>
  AG_DEVICE static void run(const Params& params, const Group& group, Shared& shared, Scheduler& scheduler,
                            Sink&) {
    group.await_inputs();
    for (; !scheduler.done(); scheduler.advance())
      RowAdder<Config, Params>(params, group, shared, scheduler.tile()).run();
  }
};

}  // namespace anygemm
