// The pass that ends a reduction. Its K is the partial results of each element, which lie `spacing` states
// apart. If they are many, earlier passes each merge a slice of them into the first of that slice.
#pragma once

#include "../kernel.hpp"
#include "../sinks/rules.hpp"

namespace anygemm {

template <class Config, class Rule>
struct CombineMainloop {
  using Shared = Nothing;
  using State = typename Rule::template State<1>;

  template <class Params, class Scheduler, class Sink>
  AG_DEVICE static void run(const Params& params, const Group& group, Shared&, Scheduler& scheduler,
                            Sink& sink) {
    group.await_inputs();
    for (; !scheduler.done() && !stopped<Config>(group); scheduler.advance()) {
      const auto tile = scheduler.tile();
      AG_NO_UNROLL
      for (int i = group.item(); i < tile.rows.count * tile.cols.count; i += Config::kItems) {
        const int row = i / tile.cols.count, col = i % tile.cols.count;
        State* const states = reinterpret_cast<State*>(params.partials.window(tile).address(row, col));
        const State state = merged(states, params.spacing, tile.k_begin, tile.k_end);
        if (params.is_last) {
          sink.take(Span<decltype(tile), 1>{tile, row, col}, Rule::result(state));
        } else {
          states[tile.k_begin * params.spacing] = state;
        }
      }
    }
  }

 private:
  AG_DEVICE static State merged(const State* states, i64 spacing, i64 first, i64 end) {
    constexpr int kInFlight = AG_SIMD ? 1 : 8;
    State all = rules::neutral_state<Rule, 1>();
    AG_NO_UNROLL
    for (; first < end; first += kInFlight) {
      State parts[kInFlight];
      AG_UNROLL
      for (int i = 0; i < kInFlight; ++i)
        parts[i] = first + i < end ? states[(first + i) * spacing] : rules::neutral_state<Rule, 1>();
      AG_UNROLL
      for (const State& part : parts) Rule::merge(all, part);
    }
    return all;
  }
};

}  // namespace anygemm
