// What each part of a kernel must provide. A part that does not is named in the compiler's first message.
#pragma once

#include "tensor.hpp"

namespace anygemm::contract {

// Says which tile, and which range of K, a work-group takes next. `Config::kRaggedK` is true if that range
// may end in the middle of a slab at a place where the operands' memory goes on.
template <class S, class Params, class Group>
concept Scheduler = requires(const Params& params, const Group& group, S scheduler, typename S::Tile tile) {
  S(params, group);
  scheduler.done() ? 0 : 1;
  tile = scheduler.tile();
  scheduler.advance();
};

// Says where element (row, k) lives. A window is some rows over a range of K. Its lines run along K if
// kAlongK, and across the rows otherwise, and it reads as zero outside them.
template <class O, class Tile>
concept Operand = requires(const O operand, const Tile& tile, Range rows, Range k) {
  typename O::Element;
  typename O::Window;
  Constant<O::kAlongK + O::kAccess>{};
  operand.window(tile, rows, k);
};

// Takes each accumulator once, as take(span, values), and runs the epilogue on it. `end_tile` is called by
// all `items` work-items that had a part in the tile, and `barrier()` joins just those.
template <class S, class Params, class Group, class Tile>
concept Sink = requires(const Params& params, const Group& group, typename S::Shared& shared, S sink,
                        const Tile& tile, u32 item, u32 items, void (*barrier)()) {
  S(params, group, shared);
  sink.end_tile(tile, item, items, barrier);
};

// Runs every tile that the scheduler gives its work-group, and hands the accumulators to the sink.
template <class M, class Params, class Group, class Scheduler, class Sink>
concept Mainloop =
    requires(const Params& params, const Group& group, typename M::Shared& shared, Scheduler& scheduler,
             Sink& sink) { M::run(params, group, shared, scheduler, sink); };

// A copy policy of `universal` brings one operand's slab into a stage, whose layout is its own choice.
// `fetch` may start loads while the stage is still being read; `commit` comes after a barrier, and fills the
// stage.
template <class C, class Group, class Window>
concept Copy = requires(const Group& group, C copy, const Window& window, typename C::Stage& stage) {
  C(group);
  copy.fetch(window);
  copy.commit(stage);
};

// An atom of `universal` owns one tile's accumulators, in its own members or in the group's `Memory`.
// `accumulate` adds the product of two stages that hold `depth` values of K, which may be none. `drain` gives
// every accumulator inside the tile to the sink exactly once, as sink.take(Span{tile, row, col}, values).
template <class A, class Group, class Tile, class StageA, class StageB, class Sink>
concept Atom = requires(const Group& group, typename A::Memory& memory, const Tile& tile, A atom, StageA& a,
                        StageB& b, int depth, Sink& sink) {
  A(group, memory, tile);
  atom.accumulate(a, b, depth);
  atom.drain(tile, sink);
};

}  // namespace anygemm::contract
