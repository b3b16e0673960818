// The passes around the product in a nearest-neighbour search. Each is a job for a team of work-items.
#pragma once

#include "../math.hpp"
#include "../sinks/shortlists.hpp"
#include "teams.hpp"

namespace anygemm::nearest {

enum class Metric { kEuclidean, kSqeuclidean, kCosine, kInnerProduct };

AG_DEVICE f32 not_a_number() { return __builtin_bit_cast(f32, 0x7fc00000); }

template <class Team, class Left, class Right>
AG_DEVICE auto dot(const Team& team, const Left& left, const Right& right) {
  typename Team::Values sum = 0;
  team.along([&](int, auto x, auto y) AG_INLINE { sum = multiply_add(x, y, sum); }, left, right);
  return team.sum(sum);
}

// y is cut into even stretches, and this finds a valid candidate in one; or -1. It starts at a scrambled
// place, so that periodic data does not give every sample the same phase. The team is a whole group.
struct PickSample {
  template <class Params, class Team>
  AG_DEVICE static void run(const Params& params, const Team& team) {
    const i64 rows = params.y.first.lines, stretches = params.samples.first.length;
    const i64 first = team.row * rows / stretches, length = (team.row + 1) * rows / stretches - first;
    const i64 start = u64(u32(team.row + 1) * 2654435769u) * length >> 32;
    i64 found = -1;
    for (i64 step = start; step < start + length && found < 0; ++step) {
      const i64 row = first + (step < length ? step : step - length);
      const auto y = line_of(params.y, row);
      if (dot(team, y, y) < rules::highest<typename Team::Acc>()) found = row;
    }
    if (team.writes()) params.samples.first.data[team.row] = found;
  }
};

// One feature's median over the samples. Unlike a mean it is not dragged away by one far row; and being a
// value of the data, it can be subtracted exactly from those around it.
template <int kMostSamples>
struct FindCentre {
  template <class Params, class Team>
  AG_DEVICE static void run(const Params& params, const Team& team) {
    using Acc = typename Team::Acc;
    constexpr Acc kAbsent = rules::highest<Acc>();
    const auto sample = [&](int i) AG_INLINE {
      const i32 row = i < params.samples.first.length ? params.samples.first.data[i] : -1;
      return row < 0 ? kAbsent : convert<Acc>(line_of(params.y, row).template load_inside<1>(0, team.row))[0];
    };
    Acc values[kMostSamples];
    const auto count_below = [&](Acc limit) AG_INLINE {
      int count = 0;
      AG_UNROLL
      for (const Acc value : values) count += value < limit;
      return count;
    };
    AG_UNROLL
    for (int i = 0; i < kMostSamples; ++i) values[i] = sample(i);

    // It is the highest value that has fewer than half below it.
    const int count = count_below(kAbsent);
    Acc median = -kAbsent;
    AG_NO_UNROLL
    for (int i = team.member(); i < params.samples.first.length; i += Team::kSize) {
      const Acc value = sample(i);
      if (value > median && 2 * count_below(value) < count) median = value;
    }
    median = team.combine(median, [](Acc& one, Acc other) AG_INLINE { one = greatest(one, other); });
    if (team.writes()) params.centre.first.data[team.row] = count ? median : 0;
  }
};

// What the score needs of one candidate; NaN for those that only pad the last tiles. With z = y - centre,
//   |x - y|^2 / 2 = z . (z / 2 + centre) - x . z + what is the same for every candidate.
template <Metric kMetric, bool kCentred>
struct Weigh {
  template <class Params, class Team>
  AG_DEVICE static void run(const Params& params, const Team& team) {
    const bool exists = team.row < params.y.first.lines;
    const auto y = line_of(params.y, exists ? team.row : 0);
    typename Team::Acc term = 0;
    if constexpr (kCentred) {
      typename Team::Values sum = 0;
      const auto subtract = [&](int at, auto given, auto centre) AG_INLINE {
        const auto z = given - centre;
        if (exists && !team.is_spare) line_of(params.centred, team.row).store(0, at, z);
        sum = multiply_add(z, multiply_add(z, 0.5f, centre), sum);
      };
      team.along(subtract, y, line_of(params.centre, 0));
      term = team.sum(sum);
    } else if constexpr (kMetric != Metric::kInnerProduct) {
      const auto square = dot(team, y, y);
      term = kMetric != Metric::kCosine ? square / 2
             : square == 0 ? 0
                           : 1 / native_sqrt(square) + 0 * square;  // NaN, not 0, for an infinite one
    }
    if (team.writes()) params.terms.first.data[team.row] = exists ? term : not_a_number();
  }
};

// The lists of entries that a search has left: `count` of them for each row, each of length k.
struct ListExtents {
  i64 count, rows, k;
};

// Puts each list in order. An entry's place is the number of those that come before it.
struct SortLists {
  template <class Params, class Team>
  AG_DEVICE static void run(const Params& params, const Team& team) {
    const int k = params.extents.k, own = team.row % k;
    const auto* const list = params.source + team.row - own;
    const auto entry = list[own];
    int place = 0;
    AG_UNROLL_BY_8
    for (int i = 0; i < k; ++i) place += list[i].before(entry);
    // The entries that only fill a list are at its end already.
    if (team.writes()) params.destination[team.row - own + (entry.col < 0 ? own : place)] = entry;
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

// Makes one list of every kFanIn. Each entry finds its place by a search in each of the other lists.
template <int kFanIn>
struct MergeLists {
  template <class Params, class Team>
  AG_DEVICE static void run(const Params& params, const Team& team) {
    const auto [count, rows, k] = params.extents;
    const i64 spacing = rows * k, within = team.row % spacing, own_place = within % k;
    const int own = team.row / spacing, first = own / kFanIn * kFanIn;
    const auto entry = params.source[team.row];
    const auto* const lists = params.source + within - own_place;

    int places[kFanIn];
    count_passing(k, places, [&, count = count](int i, int at) AG_INLINE {
      const auto other = lists[least<i64>(first + i, count - 1) * spacing + at];
      const bool comes_first = first + i < own ? !entry.before(other) : other.before(entry);
      return comes_first & (first + i < count) & (first + i != own);
    });
    i64 place = own_place;
    for (const int each : places) place += each;
    if (place < k && team.writes())
      params.destination[own / kFanIn * spacing + within - own_place + place] = entry;
  }
};

// Computes the distance of each entry afresh from x and y. With a k of 1, it first picks the best of a row's.
template <Metric kMetric, bool kIsList>
struct Measure {
  template <class Params, class Team>
  AG_DEVICE static void run(const Params& params, const Team& team) {
    using Acc = typename Team::Acc;
    const auto keep_better = [](Entry<Acc>& one, const Entry<Acc>& other) AG_INLINE {
      if (other.before(one)) one = other;
    };
    const ListExtents& extents = params.extents;
    Entry<Acc> best = Entry<Acc>::none();
    AG_NO_UNROLL
    for (i64 list = extents.count > 1 ? team.member() : 0; list < extents.count; list += Team::kSize)
      keep_better(best, params.lists[list * extents.rows + team.row]);
    if (extents.count > 1) best = team.combine(best, keep_better);

    const auto x = line_of(params.x, kIsList ? team.row / extents.k : team.row);
    const Acc distance = between(team, x, line_of(params.y, greatest(best.col, 0)));
    if (!team.writes()) return;
    using Distance = typename decltype(params.distances)::Element;
    const Vec<Acc, 1> reported = best.col < 0 ? not_a_number() : distance;
    line_of(params.indices, team.row).store(0, 0, Vec<i64, 1>(best.col));
    line_of(params.distances, team.row).store(0, 0, convert<Distance>(reported));
  }

 private:
  template <class Team, class X, class Y>
  AG_DEVICE static auto between(const Team& team, const X& x, const Y& y) {
    if constexpr (kMetric == Metric::kInnerProduct) {
      return dot(team, x, y);
    } else if constexpr (kMetric == Metric::kCosine) {
      return cosine_distance(team, x, y);
    } else {
      typename Team::Values sum = 0;
      team.along([&](int, auto a, auto b) AG_INLINE { sum = multiply_add(a - b, a - b, sum); }, x, y);
      const auto square = team.sum(sum);
      return kMetric == Metric::kEuclidean ? native_sqrt(square) : square;
    }
  }

  // 1 - cos cancels for small angles, so there it is sin^2 / (1 + cos), from the part of x that is across y.
  template <class Team, class X, class Y>
  AG_DEVICE static auto cosine_distance(const Team& team, const X& x, const Y& y) {
    using Acc = typename Team::Acc;
    const Acc xx = dot(team, x, x), xy = dot(team, x, y), yy = dot(team, y, y);
    typename Team::Values square = 0, leftover = 0;
    const auto project = [&](int, auto a, auto b) AG_INLINE {
      const auto across = multiply_add(b, -(xy / yy), a);
      square = multiply_add(across, across, square);
      leftover = multiply_add(across, b, leftover);  // which the ratio's rounding leaves along y
    };
    team.along(project, x, y);
    const Acc rr = team.sum(square), ry = team.sum(leftover), cosine = xy / native_sqrt(xx) / native_sqrt(yy);
    if (xx == 0 || yy == 0) return Acc(1);
    if (xx == rules::highest<Acc>()) return Acc(not_a_number());
    return cosine > Acc(0.5f) ? greatest<Acc>(rr - ry * (ry / yy), 0) / xx / (1 + cosine)
                              : least<Acc>(2, 1 - cosine);
  }
};

// Scores are rounded, so the measured distances may be in a slightly different order. Each counts those that
// come before it. Equal ones stay as they are.
template <Metric kMetric>
struct Rank {
  template <class Params, class Team>
  AG_DEVICE static void run(const Params& params, const Team& team) {
    using Acc = typename Team::Acc;
    const auto key = [](const auto& distances) AG_INLINE {
      return select(~is_nan(distances), kMetric == Metric::kInnerProduct ? -distances : distances,
                    rules::highest<Acc>());
    };
    const int k = params.lengths.first.length, own = team.row % k;
    const i64 row = team.row / k;
    const Vec<Acc, 1> distance = params.lengths.first.data[team.row];
    const Acc own_key = key(distance)[0];

    typename Team::Values before = 0;
    const auto count = [&](int at, auto distances) AG_INLINE {
      const auto places = lane_numbers<Team::kLanes>() + at;
      const auto keys = key(distances);
      const auto comes_first = ((keys < own_key) & (places < k)) | (equal(keys, own_key) & (places < own));
      before = select(comes_first, before + 1, before);
    };
    team.along(count, line_of(params.lengths, row));
    const int place = team.sum(before);
    if (!team.writes()) return;
    using Distance = typename decltype(params.distances)::Element;
    line_of(params.indices, row).store(0, place, Vec<i64, 1>(params.found.first.data[team.row]));
    line_of(params.distances, row).store(0, place, convert<Distance>(distance));
  }
};

}  // namespace anygemm::nearest
