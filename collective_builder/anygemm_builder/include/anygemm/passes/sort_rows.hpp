// The passes that build a `RowIndex`. The first sorts runs of entries in work-group memory, and each of the
// others merges several runs into one. Neither needs atomics, or takes longer when many keys are equal.
#pragma once

#include "row_index.hpp"

namespace anygemm {

// Looks up the destinations of a run of rows, and sorts them by radix, from the lowest digit up.
template <class Config, class Key>
struct SortMainloop {
  static constexpr int kItems = Config::kItems, kEach = Config::kEach, kRun = kItems * kEach;
  static constexpr int kDigitBits = 4, kDigits = 1 << kDigitBits;
  static_assert(kEach < 16, "a work-item counts each digit in four bits");

  struct Shared {
    alignas(16) u16 counts[kDigits * kItems];  // by digit, and then by work-item
    Key keys[kRun];
    u32 sums[2][kItems];
    u16 rows[kRun];  // where in the run each key was at first
  };

  template <class Params, class Scheduler, class Sink>
  AG_DEVICE static void run(const Params& params, const Group& group, Shared& shared, Scheduler& scheduler,
                            Sink&) {
    group.await_inputs();
    const u32 in_use = params.rows.template in_use<kItems>(group, shared.sums[0]);
    for (; !scheduler.done(); scheduler.advance()) {
      const u32 first = scheduler.tile().rows.first;
      look_up(params, group.item(), shared, first, in_use);
      AG_NO_UNROLL
      for (int shift = 0; shift < params.key_bits; shift += kDigitBits) sort_by_digit(group, shared, shift);
      write_entries(params, group.item(), shared, first);
      group.barrier();
    }
  }

 private:
  // The last row stands in for those after it, so that no branch keeps the loads apart.
  template <class Params>
  AG_DEVICE static void look_up(const Params& params, u32 item, Shared& shared, u32 first, u32 in_use) {
    u32 positions[kEach];
    typename decltype(params.rows)::Source sources[kEach];
    AG_UNROLL
    for (int i = 0; i < kEach; ++i)
      positions[i] = least<u32>(first + item * kEach + i, params.rows.count - 1);
    params.rows.find(positions, sources);
    Key keys[kEach];
    AG_UNROLL
    for (int i = 0; i < kEach; ++i) {
      const auto to = params.out0.window(params.rows.tile(sources[i]));
      const i64 picked = to.picked(to.rows.first), row = to.row(to.rows.first);
      const bool is_added = (first + item * kEach + i < in_use) & (picked != kSkipped) & (row != kSkipped);
      keys[i] = Key(params.keying.key(to, row)) | (is_added ? 0 : ~Key(0));
    }
    AG_UNROLL
    for (int i = 0, at = item * kEach; i < kEach; ++i, ++at)
      shared.keys[at] = least(keys[i], kNowhere<Key>), shared.rows[at] = at;
  }

  // Each work-item takes neighbouring entries, so those with equal digits keep their order.
  AG_DEVICE static void sort_by_digit(const Group& group, Shared& shared, int shift) {
    const u32 item = group.item();
    Key keys[kEach];
    u32 rows[kEach], ranks[kEach];
    u64 counts = 0;
    AG_UNROLL
    for (int i = 0; i < kEach; ++i) {
      keys[i] = shared.keys[item * kEach + i], rows[i] = shared.rows[item * kEach + i];
      const int field = 4 * (keys[i] >> shift & kDigits - 1);
      ranks[i] = counts >> field & 15;
      counts += u64(1) << field;
    }
    AG_UNROLL
    for (int digit = 0; digit < kDigits; ++digit)
      shared.counts[digit * kItems + item] = counts >> 4 * digit & 15;
    group.barrier();
    turn_counts_into_starts(group, shared);
    group.barrier();
    AG_UNROLL
    for (int i = 0; i < kEach; ++i)
      ranks[i] += shared.counts[(keys[i] >> shift & kDigits - 1) * kItems + item];
    AG_UNROLL
    for (int i = 0; i < kEach; ++i) shared.keys[ranks[i]] = keys[i], shared.rows[ranks[i]] = rows[i];
    group.barrier();
  }

  AG_DEVICE static void turn_counts_into_starts(const Group& group, Shared& shared) {
    u16* const ours = shared.counts + group.item() * kDigits;
    const Vec<u16, kDigits> counts = load<kDigits, 8>(ours);
    Vec<u16, kDigits> starts;
    u32 total = 0;
    AG_UNROLL
    for (int i = 0; i < kDigits; ++i) starts.set(i, total), total += counts[i];
    store<8>(ours, starts + u16(running_sum(group, shared, total) - total));
  }

  // The sum of `value` over the work-items up to this one. Each step reaches eight times as far back.
  AG_DEVICE static u32 running_sum(const Group& group, Shared& shared, u32 value) {
    const int item = group.item();
    AG_UNROLL
    for (int stride = 1, turn = 0; stride < kItems; stride *= 8, turn ^= 1) {
      shared.sums[turn][item] = value;
      group.barrier();
      AG_UNROLL
      for (int back = 1; back < 8; ++back)
        value += item >= back * stride ? shared.sums[turn][item - back * stride] : 0;
    }
    return value;
  }

  template <class Params>
  AG_DEVICE static void write_entries(const Params& params, u32 item, const Shared& shared, u32 first) {
    u32 positions[kEach];
    typename decltype(params.rows)::Source sources[kEach];
    AG_UNROLL
    for (int i = 0; i < kEach; ++i)
      positions[i] = least<u32>(first + shared.rows[i * kItems + item], params.rows.count - 1);
    params.rows.find(positions, sources);
    AG_UNROLL
    for (int i = 0, at = item; i < kEach; ++i, at += kItems) {
      if (first + at < params.index.count)
        params.index.keys[first + at] = shared.keys[at], params.index.sources[first + at] = sources[i];
    }
  }
};

// Merges every kWays runs. A work-item takes one entry, and counts those of the other runs that go before it.
template <class Config, class Key>
struct MergeMainloop {
  static constexpr int kWays = Config::kWays, kOthers = kWays - 1;
  using Shared = Nothing;

  template <class Params, class Scheduler, class Sink>
  AG_DEVICE static void run(const Params& params, const Group& group, Shared&, Scheduler& scheduler, Sink&) {
    group.await_inputs();
    for (; !scheduler.done(); scheduler.advance()) {
      const Range entries = scheduler.tile().rows;
      if (group.item() < entries.count) move(params, entries.first + group.item());
    }
  }

 private:
  template <class Params>
  AG_DEVICE static void move(const Params& params, u32 position) {
    const Key* const keys = params.runs.keys;
    const Key key = keys[position];
    const auto source = params.runs.sources[position];
    const u32 count = params.runs.count, length = params.length.value;
    u32 run = position;
    const u32 within = params.length.take_digit(run), own = run % kWays, first = (run - own) * length;

    // Runs past the end are empty. Equal keys go before this one only if their run does.
    u32 passed[kOthers], ends[kOthers], place = first + within;
    Key bounds[kOthers];
    AG_UNROLL
    for (int i = 0; i < kOthers; ++i) {
      passed[i] = least<u64>(first + u64(i + (i >= own)) * length, count);
      ends[i] = least(passed[i] + length, count);
      bounds[i] = key + (i < own);
      place -= passed[i];
    }
    // The binary searches keep step, so that their loads are in flight together.
    AG_NO_UNROLL
    for (u32 step = params.longest_step; step; step /= 2) {
      AG_UNROLL
      for (int i = 0; i < kOthers; ++i) {
        const u32 next = least(passed[i] + step, ends[i]);
        if (keys[next - 1] < bounds[i]) passed[i] = next;
      }
    }
    AG_UNROLL
    for (int i = 0; i < kOthers; ++i) place += passed[i];
    params.index.keys[place] = key, params.index.sources[place] = source;
  }
};

}  // namespace anygemm
