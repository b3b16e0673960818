// The sink that keeps each row's k lowest scores, and where they were.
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

template <class Acc>
struct Shortlists {
  Entry<Acc>* lists;  // k for each row, in each patch across
  i64 k, rows;
  // On a GPU, each row of a work-group has a pool of k entries, and then `room` for each of its owners. The
  // pools of `pool_rows` rows are interleaved.
  Entry<Acc>* pools;
  i64 pool_rows, room, slack;

  template <class Tile>
  AG_DEVICE Entry<Acc>* list(const Tile& tile, int row) const {
    return lists + (tile.progress.across * rows + tile.rows.first + row) * k;
  }
};

// For a lone work-item. Until its walk ends, a list is a heap with the worst entry on top. Then it is sorted.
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
      offer(span.tile, span.row, span.col, found,
            lanes & ((1 << least(N, span.tile.cols.count - span.col)) - 1));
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
      Epilogue::apply(params_, span, sums, Epilogue::fetch(params_, span),
                      [&](auto, const auto&, auto scores)
                          AG_INLINE { lowest = select(scores < lowest, scores, lowest); });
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

// A store that several work-items may make at once, all with one value. Threads need it to be atomic.
template <class T>
AG_DEVICE void agree(T& place, T value) {
  if constexpr (requires { native_atomic_store(place, value); }) {
    native_atomic_store(place, value);
  } else {
    place = value;
  }
}

// For many work-items. Each adds the scores that pass to its part of the row's pool. Once any has added more
// than `slack`, each row's pool is cut down to its k best by one work-item. The lists are left unsorted.
template <class Config, class Params, class Epilogue>
class PooledShortlists {
  using Acc = typename Config::Accumulator;
  using Found = Entry<Acc>;
  static constexpr int kOwners = Config::kOwners, kHandful = 4, kInFlight = 32 / sizeof(Acc);
  // The pivots take the registers that held the sums.
  static constexpr int kPivots = Config::kTileM * Config::kTileN > 16 * Config::kItems ? 8 : 6;

  struct Row {
    Found limit;
    int counts[1 + kOwners];  // of those that were kept, and then of what each owner has added

    AG_DEVICE int total() const {
      int sum = 0;
      for (const int count : counts) sum += count;
      return sum;
    }
  };

 public:
  struct Shared {
    Row rows[Config::kTurns][Config::kTileM];
    // The number of a tile that filled a pool. Even and odd ones are apart, so none is set while it is read.
    u32 filled_by[Config::kTurns][2];
  };

  AG_DEVICE PooledShortlists(const Params& params, const Group& group, Shared& shared)
      : params_(params), shared_(shared), group_(group.id()) {
    for (int i = group.item(); i < Config::kTurns * Config::kTileM; i += Config::kItems)
      shared.rows[i / Config::kTileM][i % Config::kTileM] = {Found::none()};
    if (group.item() < 2 * Config::kTurns) shared.filled_by[group.item() / 2][group.item() % 2] = 0;
    group.barrier();
  }

  template <class Span, int N, class Inputs>
  AG_DEVICE void take(const Span& span, const Vec<Acc, N>& acc, const Inputs& inputs) const {
    Epilogue::apply(params_, span, acc, inputs, [&](auto, const auto&, const Vec<Acc, N>& scores) AG_INLINE {
      Row& row = shared_.rows[span.tile.turn][span.row];
      const Found limit = row.limit;
      const Acc lowest = rules::extreme_lane<false>(scores)[0];
      const i32 first = span.tile.cols.first + span.col;
      // A score that equals the limit passes only if its column may be the lower.
      if (!Found{lowest, first}.before(limit) || span.row >= span.tile.rows.count) return;

      const u32 owner = owner_of<Config>(span), pitch = params_.out0.pool_rows;
      const u32 start = start_of(1 + owner);
      Found* const pool = pool_of(span.tile, span.row);
      u32 end = start + row.counts[1 + owner];
      const Acc bound = limit.col < 0 ? kLargest : limit.score;
      AG_UNROLL
      for (int lane = 0; lane < N; ++lane) {
        if (scores[lane] <= bound) pool[end++ * pitch] = {scores[lane], first + Span::offset(lane)};
      }
      row.counts[1 + owner] = end - start;
      if (end - start > u32(params_.out0.slack)) agree(shared_.filled_by[span.tile.turn][tile_ % 2], tile_);
    });
  }

  template <class Span, int N>
  AG_DEVICE void take(const Span& span, const Vec<Acc, N>& acc) const {
    take(span, acc, Epilogue::fetch(params_, span));
  }

  template <class Tile, class Barrier>
  AG_DEVICE void end_tile(const Tile& tile, u32 item, u32 items, Barrier barrier) const {
    barrier();
    const bool is_full = shared_.filled_by[tile.turn][tile_ % 2] == tile_;
    ++tile_;
    if (!is_full && !tile.progress.ends_row) return;
    const int hands = items / greatest(1, tile.rows.count);  // for each row
    if (hands > 1) {
      if (item < tile.rows.count * hands) rank_all(tile, item / hands, item % hands, hands);
      barrier();
    }
    AG_NO_UNROLL
    for (int row = item; row < tile.rows.count; row += items) cut_down(tile, row, hands);
    barrier();
  }

 private:
  static constexpr Acc kLargest =
      __builtin_bit_cast(Acc, __builtin_bit_cast(Unsigned<Acc>, rules::highest<Acc>()) - 1);

  AG_DEVICE u32 start_of(u32 part) const {
    return part ? u32(params_.out0.k) + (part - 1) * u32(params_.out0.room) : 0;
  }

  template <class Tile>
  AG_DEVICE Found* pool_of(const Tile& tile, u32 row) const {
    const u32 size = start_of(1 + kOwners) * u32(params_.out0.pool_rows);
    return params_.out0.pools + u64(group_ * Config::kTurns + tile.turn) * size + row;
  }

  // It may also visit `none`.
  template <class Visit>
  AG_DEVICE void each_entry(const Found* pool, const Row& row, Visit visit) const {
    const u32 pitch = params_.out0.pool_rows;
    AG_NO_UNROLL
    for (int part = 0; part <= kOwners; ++part) {
      const Found* from = pool + start_of(part) * pitch;
      AG_NO_UNROLL
      for (int left = row.counts[part]; left > 0; left -= kInFlight, from += kInFlight * pitch) {
        Found entries[kInFlight];
        AG_UNROLL
        for (int i = 0; i < kInFlight; ++i) entries[i] = i < left ? from[i * pitch] : Found::none();
        AG_UNROLL
        for (const Found& entry : entries) visit(entry);
      }
    }
  }

  // Finds how many entries come before each pivot, or are it.
  template <int N>
  AG_DEVICE void find_ranks(const Found* pool, const Row& row, const Found (&pivots)[N],
                            int (&ranks)[N]) const {
    each_entry(pool, row, [&](const Found& entry) AG_INLINE {
      AG_UNROLL
      for (int i = 0; i < N; ++i) ranks[i] += !pivots[i].before(entry);
    });
  }

  // The k-th of more than k entries. Each round ranks an even sample of those that it may still be.
  AG_DEVICE Found find_limit(const Found* pool, const Row& row, int total) const {
    const int k = params_.out0.k;
    Found low{rules::lowest<Acc>(), -1}, high = Found::none();
    int up_to_low = 0, below_high = total;
    while (true) {
      Found pivots[kPivots];
      AG_UNROLL
      for (Found& pivot : pivots) pivot = low;
      const int step = ceil_div(below_high - up_to_low, kPivots);
      int countdown = step / 2, ranks[kPivots] = {};
      each_entry(pool, row, [&](const Found& entry) AG_INLINE {
        if (!(low.before(entry) & entry.before(high)) || countdown--) return;
        AG_UNROLL
        for (int i = kPivots - 1; i > 0; --i) pivots[i] = pivots[i - 1];
        pivots[0] = entry, countdown = step - 1;
      });
      find_ranks(pool, row, pivots, ranks);
      AG_UNROLL
      for (int i = 0; i < kPivots; ++i) {
        if (ranks[i] <= k && ranks[i] > up_to_low) low = pivots[i], up_to_low = ranks[i];
        if (ranks[i] > k && ranks[i] <= below_high) high = pivots[i], below_high = ranks[i] - 1;
      }
      if (up_to_low == k) return low;
    }
  }

  // Whether it is quicker for several work-items to rank every entry than for one to search.
  AG_DEVICE static bool suits_ranking(int total, int hands) { return hands > 1 && total < 16 * hands; }

  // Each hand takes several entries at once. Their loads also bring the pool into the cache all together.
  template <class Tile>
  AG_DEVICE void rank_all(const Tile& tile, int index, int hand, int hands) const {
    Row& row = shared_.rows[tile.turn][index];
    const Found* const pool = pool_of(tile, index);
    const int total = row.total();
    if (total <= params_.out0.k || !suits_ranking(total, hands)) return;
    AG_NO_UNROLL
    for (int first = hand * kHandful; first < total; first += hands * kHandful) {
      Found own[kHandful];
      AG_UNROLL
      for (int i = 0; i < kHandful; ++i) {
        int part = 0, place = least(first + i, total - 1);
        while (place >= row.counts[part]) place -= row.counts[part++];
        own[i] = pool[(start_of(part) + place) * u32(params_.out0.pool_rows)];
      }
      int ranks[kHandful] = {};
      find_ranks(pool, row, own, ranks);
      AG_UNROLL
      for (int i = 0; i < kHandful; ++i) {
        if (ranks[i] == params_.out0.k) row.limit = own[i];
      }
    }
  }

  // The best go to the front of the pool, or at the end of a walk to the row's list.
  template <class Tile>
  AG_DEVICE void cut_down(const Tile& tile, int index, int hands) const {
    Row& row = shared_.rows[tile.turn][index];
    Found* const pool = pool_of(tile, index);
    const bool is_last = tile.progress.ends_row;
    const int total = row.total();
    const bool has_limit = total <= params_.out0.k || suits_ranking(total, hands);
    const Found limit = has_limit ? row.limit : find_limit(pool, row, total);

    int kept = 0;
    Found* const to = is_last ? params_.out0.list(tile, index) : pool;
    const u32 pitch = is_last ? 1 : params_.out0.pool_rows;
    each_entry(pool, row, [&](const Found& entry) AG_INLINE {
      if (entry.col >= 0 && !limit.before(entry)) to[kept++ * pitch] = entry;
    });
    for (int i = kept; is_last && i < params_.out0.k; ++i) to[i] = Found::none();
    row = is_last ? Row{Found::none()} : Row{limit, {kept}};
  }

  const Params& params_;
  Shared& shared_;
  u32 group_;
  mutable u32 tile_ = 1;
};

template <class Config, class Params, class Epilogue>
using KeepShortlists =
    If<AG_SIMD, HeapShortlists<Config, Params, Epilogue>, PooledShortlists<Config, Params, Epilogue>>;

}  // namespace anygemm
