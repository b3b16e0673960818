// The passes around the product in a nearest-neighbour search. Each is a job for a team of work-items.
#pragma once

#include "../math.hpp"
#include "../sinks/row_minimum.hpp"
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
      if (dot(team, y, y) < Best<typename Team::Acc>::none().score) found = row;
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
    constexpr Acc kAbsent = Best<Acc>::none().score;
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

// Picks the best of a row's slices, and computes its distance afresh from x and y.
template <Metric kMetric>
struct Finish {
  template <class Params, class Team>
  AG_DEVICE static void run(const Params& params, const Team& team) {
    using Acc = typename Team::Acc;
    Best<Acc> best = Best<Acc>::none();
    AG_NO_UNROLL
    for (i64 slice = params.slices > 1 ? team.member() : 0; slice < params.slices; slice += Team::kSize) {
      const i64 at = slice * params.scores.slice_stride + team.row;
      best.consider({params.scores.first.data[at], params.cols.first.data[at]});
    }
    if (params.slices > 1)
      best = team.combine(best, [](auto& one, const auto& other) AG_INLINE { one.consider(other); });

    const Acc distance = between(team, line_of(params.x, team.row), line_of(params.y, greatest(best.col, 0)));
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
    if (xx == Best<Acc>::none().score) return Acc(not_a_number());
    return cosine > Acc(0.5f) ? greatest<Acc>(rr - ry * (ry / yy), 0) / xx / (1 + cosine)
                              : least<Acc>(2, 1 - cosine);
  }
};

}  // namespace anygemm::nearest
