// The mainloop of helper passes that reduce: each row goes to a team of work-items, which runs a job on it.
#pragma once

#include "../kernel.hpp"

namespace anygemm {

// The work-items that share one row, and take turns along it. All the teams of a group must call `combine`
// at the same points.
template <class Config>
class Team {
 public:
  using Acc = typename Config::Accumulator;
  static constexpr int kSize = Config::kTeam, kLanes = Config::kLanes;
  using Values = Vec<Acc, kLanes>;

  const i64 row;
  const bool is_spare;  // past the last row, it repeats that one and must write nothing

  AG_DEVICE Team(const Group& group, void* slots, i64 row, bool is_spare)
      : row(row), is_spare(is_spare), group_(group), slots_(slots) {}

  AG_DEVICE int member() const { return group_.item() % kSize; }
  AG_DEVICE bool writes() const { return member() == 0 && !is_spare; }

  // Calls visit(offset, values...) on this member's share of some lines. Past their end the values are zero.
  template <class Visit, class First, class... Others>
  AG_DEVICE void along(Visit visit, const First& first, const Others&... others) const {
    int at = member() * kLanes;
    const auto take = [&](auto runs) AG_INLINE {
      AG_NO_UNROLL
      for (; at + (runs.value - 1) * kStep + kLanes <= first.length; at += runs.value * kStep) {
        [&](const auto... held) AG_INLINE {
          AG_UNROLL
          for (int i = 0; i < decltype(runs)::value; ++i)
            visit(at + i * kStep, convert<Acc>(held.runs[i])...);
        }(hold(runs, first, at), hold(runs, others, at)...);
      }
    };
    if constexpr (!AG_SIMD) take(Constant<4>{});  // a GPU needs many loads in flight
    take(Constant<1>{});
    if (at < first.length)
      visit(at, convert<Acc>(first.template gather<kLanes>(0, at)),
            convert<Acc>(others.template gather<kLanes>(0, at))...);
  }

  // Every member gets the same bits. A T has at most 16 bytes.
  template <class T, class Merge>
  AG_DEVICE T combine(T value, Merge merge) const {
    if constexpr (kSize > 1) {
      T* const slots = static_cast<T*>(slots_);
      slots[group_.item()] = value;
      group_.barrier();
      const T* const ours = slots + group_.item() / kSize * kSize;
      value = ours[0];
      AG_UNROLL_BY_8
      for (int other = 1; other < kSize; ++other) merge(value, ours[other]);
      group_.barrier();
    }
    return value;
  }

  template <int N>
  AG_DEVICE Acc sum(const Vec<Acc, N>& values) const {
    return combine(sum_lanes(values)[0], [](Acc& total, Acc part) AG_INLINE { total += part; });
  }

 private:
  static constexpr int kStep = kSize * kLanes;

  template <int kRuns, class T, int kAccess>
  AG_DEVICE static auto hold(Constant<kRuns>, const Window<T, kAccess>& line, int at) {
    struct {
      Vec<T, kLanes> runs[kRuns];
    } held;
    AG_UNROLL
    for (int i = 0; i < kRuns; ++i) held.runs[i] = line.template load_inside<kLanes>(0, at + i * kStep);
    return held;
  }

  const Group& group_;
  void* slots_;
};

template <class Tensor>
AG_DEVICE auto line_of(const Tensor& tensor, i64 row) {
  return tensor.first.window({row, 1}, {0, int(tensor.first.length)});
}

// The work-group memory through which the members of a team combine their values.
template <class Config>
struct TeamSlots {
  alignas(16) char slots[Config::kItems][16];
};

template <class Config, class Job>
struct TeamMainloop {
  using Shared = TeamSlots<Config>;

  template <class Params, class Scheduler, class Sink>
  AG_DEVICE static void run(const Params& params, const Group& group, Shared& shared, Scheduler& scheduler,
                            Sink&) {
    group.await_inputs();
    for (; !scheduler.done() && !stopped<Config>(group); scheduler.advance()) {
      const Range rows = scheduler.tile().rows;
      for (int first = 0; first < rows.count; first += Config::kItems / Config::kTeam) {
        const int row = first + group.item() / Config::kTeam;
        Job::run(params, Team<Config>(group, shared.slots, rows.first + least(row, rows.count - 1),
                                      row >= rows.count));
      }
    }
  }
};

}  // namespace anygemm
