// The sink that keeps each row's k lowest scores, and where they were. A walk leaves them in order.
//
// Almost every score is above the k-th so far, and costs one comparison. The scheduler jumps about among the
// columns, so that this also holds if they are sorted.
#pragma once

#include "reduce.hpp"

namespace anygemm {

template <class Acc>
struct alignas(2 * sizeof(Acc)) Entry {
  Acc score;
  i32 col;

  // It fills the end of a list. Only a lower score may take its place, so never a NaN.
  AG_DEVICE static constexpr Entry none() { return {rules::highest<Acc>(), -1}; }

  AG_DEVICE bool before(const Entry& other) const {
    return (score < other.score) | ((score == other.score) & (col < other.col));
  }
};

// How many entries of each of some sorted lists pass a test. The searches' loads are in flight together.
template <int N, class Passes>
AG_DEVICE void count_passing(int length, int (&counts)[N], Passes passes) {
  AG_UNROLL
  for (int& count : counts) count = 0;
  AG_NO_UNROLL
  for (; length > 0; length /= 2) {
    const int step = (length + 1) / 2;
    AG_UNROLL
    for (int i = 0; i < N; ++i) counts[i] += passes(i, counts[i] + step - 1) ? step : 0;
  }
}

template <class Acc>
struct Shortlists {
  Entry<Acc>* lists;    // k for each row, in each patch across; and on a GPU a spare copy of them all
  Entry<Acc>* waiting;  // on a GPU, `room` for each work-item and each row that it has a share of
  i64 k, rows, to_spare;
  i64 waiting_rows, room, slack;

  template <class Tile>
  AG_DEVICE Entry<Acc>* list(const Tile& tile, int row, bool spare = false) const {
    return lists + (tile.progress.across * rows + tile.rows.first + row) * k + (spare ? to_spare : 0);
  }
};

// For a lone work-item. Until its walk ends, a list is a heap with the worst entry on top.
template <class Config, class Params, class Epilogue>
class HeapShortlists {
  using Acc = typename Config::Accumulator;

 public:
  struct Shared {
    Acc limits[Config::kTileM];
    bool is_begun[Config::kTileM];
  };

  AG_DEVICE HeapShortlists(const Params& params, const Group&, Shared& shared)
      : params_(params), shared_(shared) {
    AG_NO_UNROLL
    for (int row = 0; row < Config::kTileM; ++row) forget(row);
  }

  template <class Span, int N>
  AG_DEVICE void take(const Span& span, const Vec<Acc, N>& acc) const {
    const auto visit = [&](auto, const auto&, const Vec<Acc, N>& scores) AG_INLINE {
      const Mask<N> passes = scores <= shared_.limits[span.row];
      if (!any(passes) || span.row >= span.tile.rows.count) return;
      Acc found[N];
      store(found, scores);
      const u32 lanes = sum_lanes(bit_cast<i32>(passes) & (Vec<i32, N>(1) << lane_numbers<N>()))[0];
      offer(span.tile, span.row, span.col, found, lanes & ((1 << least(N, span.tile.cols.count - span.col)) - 1));
    };
    Epilogue::apply(params_, span, acc, Epilogue::fetch(params_, span), visit);
  }

  // Most rows of a tile hold nothing for the list, and one test shows that.
  template <class Tile>
  AG_DEVICE void take_row(const Tile& tile, int row, const Acc* acc) const {
    constexpr int kLanes = Config::kOwners;
    const auto each_span = [&](auto visit) AG_INLINE {
      for (int col = 0; col < tile.cols.count; col += kLanes)
        visit(Span<Tile, kLanes>{tile, row, col}, load<kLanes>(acc + col));
    };
    Vec<Acc, kLanes> lowest(Entry<Acc>::none().score);
    each_span([&](const auto& span, const auto& sums) AG_INLINE {
      Epilogue::apply(params_, span, sums, Epilogue::fetch(params_, span), [&](auto, const auto&, auto scores) AG_INLINE {
        lowest = select(scores < lowest, scores, lowest);
      });
    });
    if (any(lowest <= shared_.limits[row]))
      each_span([&](const auto& span, const auto& sums) AG_INLINE { take(span, sums); });
  }

  template <class Tile, class Barrier>
  AG_DEVICE void end_tile(const Tile& tile, u32, u32, Barrier) const {
    for (int row = 0; tile.progress.ends_row && row < tile.rows.count; ++row) {
      Entry<Acc>* const heap = heap_of(tile, row);
      for (int size = params_.out0.k - 1; size > 0; --size) {
        const Entry<Acc> last = heap[size];
        heap[size] = heap[0];
        replace_top(heap, size, last);
      }
      forget(row);
    }
  }

 private:
  AG_DEVICE void forget(int row) const {
    shared_.limits[row] = Entry<Acc>::none().score, shared_.is_begun[row] = false;
  }

  template <class Tile>
  AG_DEVICE Entry<Acc>* heap_of(const Tile& tile, int row) const {
    Entry<Acc>* const heap = params_.out0.list(tile, row);
    for (int i = 0; !shared_.is_begun[row] && i < params_.out0.k; ++i) heap[i] = Entry<Acc>::none();
    shared_.is_begun[row] = true;
    return heap;
  }

  // `lanes` has a bit for each score that may belong in the list.
  template <class Tile>
  AG_DEVICE void offer(const Tile& tile, int row, int col, const Acc* scores, u32 lanes) const {
    Entry<Acc>* const heap = heap_of(tile, row);
    AG_NO_UNROLL
    for (; lanes; lanes &= lanes - 1) {
      const int i = __builtin_ctz(lanes);
      const Entry<Acc> entry{scores[i], i32(tile.cols.first + col + i)};
      if (entry.before(heap[0])) replace_top(heap, params_.out0.k, entry);
    }
    shared_.limits[row] = heap[0].score;
  }

  // The gap sinks to the bottom, which takes no branch that is hard to predict. Most entries belong near it.
  AG_DEVICE static void replace_top(Entry<Acc>* heap, int size, Entry<Acc> entry) {
    int gap = 0;
    for (int child = 1; child < size; child = 2 * gap + 1) {
      child += heap[child].before(heap[least(child + 1, size - 1)]);
      heap[gap] = heap[child], gap = child;
    }
    for (; gap > 0 && heap[(gap - 1) / 2].before(entry); gap = (gap - 1) / 2) heap[gap] = heap[(gap - 1) / 2];
    heap[gap] = entry;
  }

  const Params& params_;
  Shared& shared_;
};

// For many work-items. Each sets aside the scores that pass. Once any has more than `slack` waiting, all of
// them merge those into the sorted lists: an entry's new place is the number of entries that come before it.
template <class Config, class Params, class Epilogue>
class MergedShortlists {
  using Acc = typename Config::Accumulator;
  using Found = Entry<Acc>;
  static constexpr int kOwners = Config::kOwners, kRows = Config::kTileM;
  static constexpr int kTogether = 4;  // the entries that a work-item places at a time

  struct Turn {
    Found limits[kRows];  // the last of each list
    int counts[kRows][kOwners];
    int is_full[2];  // for even and odd tiles, so that none is set while it is still being read
    int in_spare, unused;
  };

 public:
  struct Shared {
    Turn turns[Config::kTurns];
  };

  AG_DEVICE MergedShortlists(const Params& params, const Group& group, Shared& shared)
      : params_(params), shared_(shared), group_(group.id()) {
    for (Turn& turn : shared.turns) clear(turn, group.item(), Config::kItems, true, false);
    group.barrier();
  }

  template <class Span, int N, class Inputs>
  AG_DEVICE void take(const Span& span, const Vec<Acc, N>& acc, const Inputs& inputs) const {
    Epilogue::apply(params_, span, acc, inputs, [&](auto, const auto&, const Vec<Acc, N>& scores) AG_INLINE {
      Turn& turn = shared_.turns[span.tile.turn];
      const Found limit = turn.limits[span.row];
      const i32 first = span.tile.cols.first + span.col;
      // A score that equals the limit passes only if its column may be the lower.
      const Acc bound = first < limit.col ? just_above(limit.score) : limit.score;
      if (!(rules::extreme_lane<false>(scores)[0] < bound) || span.row >= span.tile.rows.count) return;

      const u32 owner = owner_of<Config>(span);
      Found* const waiting = waiting_of(span.tile, span.row, owner);
      u32 count = turn.counts[span.row][owner];
      AG_UNROLL
      for (int lane = 0; lane < N; ++lane) {
        if (scores[lane] < bound) waiting[count++] = {scores[lane], first + Span::offset(lane)};
      }
      turn.counts[span.row][owner] = count;
      if (count > u32(params_.out0.slack)) turn.is_full[span.tile.progress.step % 2] = true;
    });
  }

  template <class Span, int N>
  AG_DEVICE void take(const Span& span, const Vec<Acc, N>& acc) const {
    take(span, acc, Epilogue::fetch(params_, span));
  }

  template <class Tile, class Barrier>
  AG_DEVICE void end_tile(const Tile& tile, u32 item, u32 items, Barrier barrier) const {
    Turn& turn = shared_.turns[tile.turn];
    const int k = params_.out0.k, rows = greatest(0, tile.rows.count);
    if (tile.progress.step == 0) {
      AG_NO_UNROLL
      for (int i = item; i < rows * k; i += items) params_.out0.list(tile, 0)[i] = Found::none();
    }
    barrier();
    if (!turn.is_full[tile.progress.step % 2] && !tile.progress.ends_row) return;

    // Each merge goes from one copy to the other, so a walk may end with one that only brings the lists back.
    bool in_spare = turn.in_spare;
    AG_NO_UNROLL
    do {
      move_listed(tile, turn, in_spare, item, items);
      place_waiting(tile, turn, in_spare, item, items);
      in_spare = !in_spare;
      barrier();
      clear(turn, item, items, tile.progress.ends_row, in_spare);
      barrier();
    } while (tile.progress.ends_row && in_spare);
  }

 private:
  AG_DEVICE static Acc just_above(Acc x) {
    constexpr Acc kTiny = 1e-30f, kHuge = __builtin_bit_cast(
                                      Acc, Unsigned<Acc>(-1) - (Unsigned<Acc>(1) << kMantissaBits<Acc>));
    return x > kHuge ? x + ((x < 0 ? -x : x) * Acc(2e-7f) + kTiny) : kHuge / 2;
  }

  AG_DEVICE static void clear(Turn& turn, u32 item, u32 items, bool limits_too, bool in_spare) {
    AG_NO_UNROLL
    for (u32 i = item; i < kRows * kOwners; i += items) {
      turn.counts[i / kOwners][i % kOwners] = 0;
      if (limits_too && i < kRows) turn.limits[i] = Found::none();
    }
    if (item == 0) turn.is_full[0] = turn.is_full[1] = false, turn.in_spare = in_spare;
  }

  template <class Tile>
  AG_DEVICE Found* waiting_of(const Tile& tile, u32 row, u32 owner) const {
    const auto& lists = params_.out0;
    const u32 line = (group_ * Config::kTurns + tile.turn) * u32(lists.waiting_rows) + row;
    return lists.waiting + (line * kOwners + owner) * u32(lists.room);
  }

  // Adds to each place the number of the row's waiting entries that come before that entry.
  template <class Tile>
  AG_DEVICE void count_waiting(const Tile& tile, const Turn& turn, int row, const Found (&entries)[kTogether],
                               int (&places)[kTogether]) const {
    constexpr int kInFlight = 4;
    AG_NO_UNROLL
    for (int owner = 0; owner < kOwners; ++owner) {
      const Found* const waiting = waiting_of(tile, row, owner);
      const int count = turn.counts[row][owner];
      AG_NO_UNROLL
      for (int first = 0; first < count; first += kInFlight) {
        Found others[kInFlight];
        AG_UNROLL
        for (int i = 0; i < kInFlight; ++i)
          others[i] = first + i < count ? waiting[first + i] : Found::none();
        AG_UNROLL
        for (int i = 0; i < kInFlight * kTogether; ++i)
          places[i % kTogether] += others[i / kTogether].before(entries[i % kTogether]);
      }
    }
  }

  // Takes up to kTogether of `count` entries, and puts each at its new place, if that is within the list.
  template <class Tile, class Listed>
  AG_DEVICE void move(const Tile& tile, Turn& turn, int row, bool in_spare, const Found* from, int count,
                      Listed count_listed) const {
    Found entries[kTogether];
    int places[kTogether];
    AG_UNROLL
    for (int i = 0; i < kTogether; ++i) entries[i] = from[least(i, count - 1)];
    count_listed(entries, places);
    count_waiting(tile, turn, row, entries, places);
    AG_UNROLL
    for (int i = 0; i < kTogether; ++i) {
      if (i < count && places[i] < params_.out0.k)
        params_.out0.list(tile, row, !in_spare)[places[i]] = entries[i];
      if (i < count && places[i] == params_.out0.k - 1) turn.limits[row] = entries[i];
    }
  }

  template <class Tile>
  AG_DEVICE void move_listed(const Tile& tile, Turn& turn, bool in_spare, u32 item, u32 items) const {
    const int k = params_.out0.k, pieces = ceil_div(k, kTogether);
    AG_NO_UNROLL
    for (int i = item; i < tile.rows.count * pieces; i += items) {
      const int row = i / pieces, first = i % pieces * kTogether;
      move(tile, turn, row, in_spare, params_.out0.list(tile, row, in_spare) + first, k - first,
           [&](const auto&, int (&places)[kTogether]) AG_INLINE {
             each_lane(count_to<kTogether>(), [&](int j) AG_INLINE { places[j] = first + j; });
           });
    }
  }

  // With few rows, several work-items share what one owner has set aside.
  template <class Tile>
  AG_DEVICE void place_waiting(const Tile& tile, Turn& turn, bool in_spare, u32 item, u32 items) const {
    const int lines = tile.rows.count * kOwners, hands = greatest<int>(1, items / greatest(1, lines));
    AG_NO_UNROLL
    for (int i = item; i < lines * hands; i += items) {
      const int row = i / hands / kOwners, owner = i / hands % kOwners, count = turn.counts[row][owner];
      const Found* const list = params_.out0.list(tile, row, in_spare);
      AG_NO_UNROLL
      for (int first = i % hands * kTogether; first < count; first += hands * kTogether) {
        move(tile, turn, row, in_spare, waiting_of(tile, row, owner) + first, count - first,
             [&](const Found(&entries)[kTogether], int (&places)[kTogether]) AG_INLINE {
               count_passing(params_.out0.k, places,
                             [&](int j, int at) AG_INLINE { return list[at].before(entries[j]); });
             });
      }
    }
  }

  const Params& params_;
  Shared& shared_;
  u32 group_;
};

template <class Config, class Params, class Epilogue>
using KeepShortlists =
    If<AG_SIMD, HeapShortlists<Config, Params, Epilogue>, MergedShortlists<Config, Params, Epilogue>>;

}  // namespace anygemm
