// The sink for an epilogue that returns reductions. It combines what a work-group meets into running states,
// and writes those out as partial results. `passes/combine.hpp` then merges them, always in one order.
#pragma once

#include "../schedulers/walks.hpp"
#include "kept_tile.hpp"
#include "rules.hpp"

namespace anygemm {

// What a work-group has a running state for. A reduction over nothing but batch axes keeps each element.
enum class Kept { kRows, kColumns, kElements };

// Where one reduction's partial results go: the elements of `Tensor` are the words of its states.
// kOutput only gives each reduction a type of its own, by which `Reduce` finds its running states.
template <class Tensor, class Rule_, Kept kKept_, int kBatchRank, int kOutput>
struct Partials {
  using Rule = Rule_;
  using State = typename Rule::template State<1>;
  static constexpr Kept kKept = kKept_;

  Tensor words;
  i64 tile_n;
  i64 row_weight, col_weight, batch_weights[kBatchRank];  // in the position that an argmax gives

  // With `adds`, the part already holds a state.
  AG_DEVICE void write(Tile<kBatchRank> tile, int part, int row, int col, State state, bool adds) const {
    if constexpr (requires { Rule::place(state, 0, 0); }) {
      i64 rest = kKept == Kept::kRows ? (tile.rows.first + row) * row_weight : 0;
      for (int axis = 0; axis < kBatchRank; ++axis) rest += tile.batch[axis] * batch_weights[axis];
      Rule::place(state, kKept == Kept::kRows ? col_weight : row_weight, rest);
    }
    tile.slice = part;
    State& kept = *reinterpret_cast<State*>(words.window(tile).address(row, col));
    if (adds) Rule::merge(state, kept);
    kept = state;
  }
};

// The values of a span, with the rule's neutral one past the tile's last column.
template <class Rule, class Span, class T, int N>
AG_DEVICE Vec<T, N> within_tile(const Span& span, const Vec<T, N>& values) {
  const Vec<i64, 1> end = span.tile.cols.first + span.tile.cols.count;
  if (span.col + Span::offset(N - 1) < span.tile.cols.count) return values;
  return select(span.col_below(end), values, Rule::kNeutral);
}

// Which of the kOwners work-items that share a row has this span. Neighbours hold neighbouring runs; and a
// new set of them takes over every kOwnedWidth columns.
template <class Config, class Span>
AG_DEVICE u32 owner_of(const Span& span) {
  constexpr u32 kAcross = Span::kPitch / Span::kRun;
  const u32 col = span.col, set = Config::kOwners > kAcross ? col / Config::kOwnedWidth : 0;
  return set * kAcross + col % Span::kPitch / Span::kRun;
}

// The work-group memory of one reduction, and what is done with it.
template <class Config, class Output, Kept = Output::kKept>
struct Running {
  using Rule = typename Output::Rule;

  AG_DEVICE void clear(u32) {}

  template <class Span, class T, int N>
  AG_DEVICE void take(const Output& output, const Span& span, const Vec<T, N>& values) {
    for (int lane = 0; lane < N; ++lane) {
      const int col = span.col + Span::offset(lane);
      if (span.row < span.tile.rows.count && col < span.tile.cols.count)
        output.write(span.tile, 0, span.row, col, Rule::template of<1>(values[lane], 0), false);
    }
  }

  template <class Tile>
  AG_DEVICE void end_tile(const Output&, const Tile&, u32, u32) {}
};

// A row is shared between kOwners work-items, or between the lanes of a SIMD register. Each has a state of
// its own, and meets its columns in rising order.
template <class Config, class Output>
struct Running<Config, Output, Kept::kRows> {
  using Rule = typename Output::Rule;
  using Index = typename Rule::Index;
  static constexpr int kLanes = AG_SIMD ? Config::kOwners : 1, kSlots = Config::kOwners / kLanes;
  using State = typename Rule::template State<kLanes>;

  State states[Config::kTurns * Config::kTileM][kSlots];

  AG_DEVICE void clear(u32 item) {
    AG_NO_UNROLL
    for (u32 i = item; i < Config::kTurns * Config::kTileM * kSlots; i += Config::kItems)
      states[i / kSlots][i % kSlots] = rules::neutral_state<Rule, kLanes>();
  }

  // With SIMD, a lane's position is that of its span until the lanes are merged.
  template <class Span, class T, int N>
  AG_DEVICE static void add(State& state, const Span& span, const Vec<T, N>& values) {
    const Index first = span.tile.cols.first + span.col;
    if constexpr (AG_SIMD) {
      Rule::template merge<true>(state, Rule::of(values, Vec<Index, N>(first)));
    } else if constexpr (requires { Rule::template fold<Span>(values, first); }) {
      Rule::template merge<true>(state, Rule::template fold<Span>(values, first));
    } else {
      Rule::merge(state, rules::merge_lanes<Rule, N>(Rule::of(values, Vec<Index, N>(0))));
    }
  }

  template <class Span, class T, int N>
  AG_DEVICE void take(const Output&, const Span& span, const Vec<T, N>& values) {
    // A search makes the scores past the last column NaN by itself.
    constexpr bool kIsPadded = !AG_SIMD && requires { requires Rule::kSkipsNan; };
    State& kept = states[span.tile.turn * Config::kTileM + span.row][AG_SIMD ? 0 : owner_of<Config>(span)];
    State state = kept;
    add(state, span, kIsPadded ? values : within_tile<Rule>(span, values));
    kept = state;
  }

  template <class Tile>
  AG_DEVICE void end_tile(const Output& output, const Tile& tile, u32 item, u32 items) {
    const Progress progress = progress_of(tile, output.tile_n);
    if (!progress.ends_row) return;
    AG_NO_UNROLL
    for (int row = item; row < tile.rows.count || (!AG_SIMD && row < Config::kTileM); row += items) {
      State* const owned = states[tile.turn * Config::kTileM + row];
      State all = owned[0];
      AG_NO_UNROLL
      for (int slot = 0; slot < kSlots; ++slot) {
        if (slot) Rule::merge(all, owned[slot]);
        owned[slot] = rules::neutral_state<Rule, kLanes>();
      }
      if constexpr (requires(typename Output::State one) { Rule::place(one, 0, 0); })
        all.extra = all.extra + c_cast<Index>(lane_numbers<kLanes>());
      if (row < tile.rows.count)
        output.write(tile, progress.across, row, 0, rules::merge_lanes<Rule, kLanes>(all), false);
    }
  }
};

// A lone work-item has a state for each column. Many keep the tile's values, and then take a column each.
template <class Config, class Output>
struct Running<Config, Output, Kept::kColumns> {
  using Rule = typename Output::Rule;
  using Index = typename Rule::Index;
  static constexpr int kLanes = AG_SIMD ? Config::kOwners : 1;
  using State = typename Rule::template State<kLanes>;

  If<AG_SIMD, State[ceil_div(Config::kTileN, kLanes)], KeptTile<Config, typename Rule::Value>> memory;

  AG_DEVICE void clear(u32) {
    if constexpr (AG_SIMD) {
      for (State& each : memory) each = rules::neutral_state<Rule, kLanes>();
    }
  }

  template <class Span, class T, int N>
  AG_DEVICE void take(const Output&, const Span& span, const Vec<T, N>& values) {
    if constexpr (!AG_SIMD) {
      memory.put(span, values);
    } else if (span.row < span.tile.rows.count && span.col < span.tile.cols.count) {
      const Vec<Index, N> position(span.tile.rows.first + span.row);
      Rule::template merge<true>(memory[span.col / N], Rule::of(values, position));
    }
  }

  template <class Tile>
  AG_DEVICE void end_tile(const Output& output, const Tile& tile, u32 item, u32 items) {
    const Progress progress = progress_of(tile, output.tile_n);
    AG_NO_UNROLL
    for (int col = item; col < tile.cols.count && tile.rows.count > 0; col += items)
      output.write(tile, progress.down, 0, col, column(tile, col), !progress.is_top);
    for (int col = 0; AG_SIMD && col < tile.cols.count; col += kLanes) {
      if constexpr (AG_SIMD) memory[col / kLanes] = rules::neutral_state<Rule, kLanes>();
    }
  }

 private:
  template <class Tile>
  AG_DEVICE typename Output::State column(const Tile& tile, int col) const {
    if constexpr (AG_SIMD) {
      return lane_of(memory[col / kLanes], col % kLanes);
    } else {
      State state = rules::neutral_state<Rule, 1>();
      AG_UNROLL_BY_8
      for (int row = 0; row < tile.rows.count; ++row) {
        const Vec<Index, 1> position(tile.rows.first + row);
        Rule::template merge<true>(state, Rule::of(memory.at(tile.turn, row, col), position));
      }
      return state;
    }
  }

  AG_DEVICE static typename Output::State lane_of(const State& state, int lane) {
    if constexpr (requires { state.extra; }) {
      return {state.value[lane], state.extra[lane]};
    } else {
      return {state.value[lane]};
    }
  }
};

template <class Params, class Member>
Member member_type(Member Params::*);

// kReduced are the members of Params that are `Partials`. Any other output is stored as usual.
template <class Config, class Params, class Epilogue, auto... kReduced>
class Reduce : public Store<Params, Epilogue> {
  template <auto kMember>
  using OutputAt = decltype(member_type(kMember));

  template <class Output>
  static constexpr bool kByRows = requires { requires Output::kKept == Kept::kRows; };

 public:
  struct Shared : Running<Config, OutputAt<kReduced>>... {};

  AG_DEVICE Reduce(const Params& params, const Group& group, Shared& shared)
      : Store<Params, Epilogue>(params), shared_(shared) {
    (running(params.*kReduced).clear(group.item()), ...);
    if constexpr (Config::kItems > 1) group.barrier();
  }

  template <class Span, class Output, class Values>
  AG_DEVICE void put(const Span& span, const Output& output, const Values& values) const {
    if constexpr (requires { Output::kKept; }) {
      running(output).take(output, span, values);
    } else {
      span.store(output, values);
    }
  }

  template <class Span, class Acc, int N, class Inputs>
  AG_DEVICE void take(const Span& span, const Vec<Acc, N>& acc, const Inputs& inputs) const {
    Epilogue::apply(this->params_, span, acc, inputs,
                    [&](auto, const auto& output, const auto& values)
                        AG_INLINE { put(span, output, values); });
  }

  template <class Span, class Acc, int N>
  AG_DEVICE void take(const Span& span, const Vec<Acc, N>& acc) const {
    take(span, acc, Epilogue::fetch(this->params_, span));
  }

  // With SIMD, a row comes whole, so that its states can stay in registers.
  template <class Tile, class Acc>
  AG_DEVICE void take_row(const Tile& tile, int row, const Acc* acc) const {
    constexpr int kLanes = Config::kOwners;
    struct : Held<OutputAt<kReduced>>... {
    } held;
    const auto step = [&](int col, auto is_whole) AG_INLINE {
      const Span<Tile, kLanes> span{tile, row, col};
      const auto visit = [&]<class Output>(auto, const Output& output, const auto& values) AG_INLINE {
        if constexpr (kByRows<Output>) {
          Running<Config, Output>::add(
              static_cast<Held<Output>&>(held).state, span,
              is_whole.value ? values : within_tile<typename Output::Rule>(span, values));
        } else {
          put(span, output, values);
        }
      };
      Epilogue::apply(this->params_, span, load<kLanes>(acc + col), Epilogue::fetch(this->params_, span),
                      visit);
    };
    int col = 0;
    for (; col + kLanes <= tile.cols.count; col += kLanes) step(col, Constant<1>{});
    if (col < tile.cols.count) step(col, Constant<0>{});
    (keep(this->params_.*kReduced, held, row), ...);
  }

  template <class Tile, class Barrier>
  AG_DEVICE void end_tile(const Tile& tile, u32 item, u32 items, Barrier barrier) const {
    if ((kByRows<OutputAt<kReduced>> && ...) && !progress_of(tile, 1).ends_row) return;
    barrier();
    (running(this->params_.*kReduced).end_tile(this->params_.*kReduced, tile, item, items), ...);
    barrier();
  }

 private:
  template <class Output>
  struct Held {
    using Rule = typename Output::Rule;
    typename Rule::template State<Config::kOwners> state = rules::neutral_state<Rule, Config::kOwners>();
  };

  template <class Output, class All>
  AG_DEVICE void keep(const Output& output, const All& held, int row) const {
    if constexpr (kByRows<Output>)
      Output::Rule::template merge<true>(running(output).states[row][0],
                                         static_cast<const Held<Output>&>(held).state);
  }

  template <class Output>
  AG_DEVICE Running<Config, Output>& running(const Output&) const {
    return shared_;
  }

  Shared& shared_;
};

}  // namespace anygemm
