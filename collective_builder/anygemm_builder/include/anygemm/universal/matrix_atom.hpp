// The atom for every matrix instruction that the lanes of a sub-group issue together. Each sub-group keeps
// one block of the tile's sums in its registers.
//
// An Instruction has one function: sums = apply(group, a, b, sums), on each lane's own words and sums.
// The builder works out the Arrangement from the lane layouts in the atom's record; see arrangement.py.
#pragma once

#include "chunk_stage.hpp"

#ifndef AG_UNROLL_INSTRUCTIONS
#define AG_UNROLL_INSTRUCTIONS AG_UNROLL
#endif

namespace anygemm::universal {

// Takes a number to a row and a column.
template <class Rows, class Cols>
struct Places {
  static constexpr int kCount = Rows::kCount;

  AG_DEVICE static constexpr u32 row(u32 number) { return Rows::at(number); }
  AG_DEVICE static constexpr u32 col(u32 number) { return Cols::at(number); }
};

// One lane's words of an operand, for kSteps instructions that follow each other along K.
template <class Reads, int kSteps>
class Share {
  using Word = typename Reads::Word;
  using Loads = typename Reads::Loads;
  static constexpr int kRun = Reads::kRun, kWords = Loads::kCount * kRun / kSteps;

 public:
  // `repeat` says which of the block's instructions, down or across, they are for.
  template <class Stage>
  AG_DEVICE void read(const Stage& stage, u32 own_offset, int repeat, int k) {
    AG_UNROLL
    for (int i = 0; i < Loads::kCount; ++i) {
      const u32 offset =
          Stage::offset(own_offset, Reads::Repeats::at(repeat) + Loads::row(i), k + Loads::col(i));
      splice(words_, i * kRun, load<kRun, kRun>(reinterpret_cast<const Word*>(stage.bytes + offset)));
    }
  }

  AG_DEVICE Vec<Word, kWords> for_step(int step) const {
    Vec<Word, kWords> words;
    AG_UNROLL
    for (int i = 0; i < kWords; ++i) words.set(i, words_[Reads::Order::at(step * kWords + i)]);
    return words;
  }

 private:
  Vec<Word, kWords * kSteps> words_;
};

template <class Config, class Arrangement, class Instruction>
class MatrixAtom {
  using Acc = typename Config::Accumulator;
  using A = typename Arrangement::A;
  using B = typename Arrangement::B;
  using Sums = typename Arrangement::Sums;
  static constexpr int kLanes = Sums::Lanes::kCount, kSteps = Arrangement::kSteps;
  static constexpr int kDown = A::Repeats::kCount, kAcross = B::Repeats::kCount;
  static constexpr int kRows = Sums::Rows::kCount, kCols = Sums::ColOrder::kCount;  // of one lane
  static constexpr int kSums = kRows * kCols / (kDown * kAcross),
                       kBlocksDown = Config::kTileM / Config::kBlockM;

 public:
  using Memory = Nothing;

  template <class Tile>
  AG_DEVICE MatrixAtom(const Group& group, Memory&, const Tile&) : group_(group) {
    AG_UNROLL
    for (auto& each : sums_) each = zeros<Acc, kSums>();
  }

  // A short last slab is padded with zeros.
  template <class StageA, class StageB>
  AG_DEVICE void accumulate(const StageA& stage_a, const StageB& stage_b, int) {
    const u32 own_a = afresh(StageA::offset(block_row() + A::Lanes::row(lane()), A::Lanes::col(lane())));
    const u32 own_b = afresh(StageB::offset(block_col() + B::Lanes::row(lane()), B::Lanes::col(lane())));
    AG_UNROLL_INSTRUCTIONS
    for (int k = 0; k < Config::kTileK; k += Arrangement::kDepth) {
      Share<B, kSteps> b[kAcross];
      AG_UNROLL_INSTRUCTIONS
      for (int j = 0; j < kAcross; ++j) b[j].read(stage_b, own_b, j, k);
      AG_UNROLL_INSTRUCTIONS
      for (int i = 0; i < kDown; ++i) {
        Share<A, kSteps> a;
        a.read(stage_a, own_a, i, k);
        AG_UNROLL_INSTRUCTIONS
        for (int turn = 0; turn < kSteps * kAcross; ++turn) {
          // Consecutive instructions add to different sums, and so overlap.
          const int step = turn / kAcross, j = turn % kAcross;
          auto& sums = sums_[i * kAcross + j];
          sums = Instruction::apply(group_, a.for_step(step), b[j].for_step(step), sums);
        }
      }
    }
  }

  template <class Tile, class Sink>
  AG_DEVICE void drain(const Tile& tile, Sink& sink) {
    Vec<Acc, kCols> rows[kRows];
    AG_UNROLL
    for (int i = 0; i < kRows * kCols; ++i) {
      const int held = Sums::RowOrder::at(i / kCols) + Sums::ColOrder::at(i % kCols);
      rows[i / kCols].set(i % kCols, sums_[held / kSums][held % kSums]);
    }
    const int row = block_row() + Sums::Lanes::row(lane()), col = block_col() + Sums::Lanes::col(lane());
    // The rows move up through rows[0], so the epilogue is compiled once and no register needs an index.
    AG_NO_UNROLL
    for (int i = 0; i < kRows; ++i) {
      sink.take(Span<Tile, kCols, Sums::kRun, Sums::kPitch>{tile, row + int(Sums::Rows::at(i)), col},
                rows[0]);
      AG_UNROLL
      for (int next = 1; next < kRows; ++next) rows[next - 1] = rows[next];
    }
  }

 private:
  AG_DEVICE u32 lane() const { return group_.item() % kLanes; }
  AG_DEVICE u32 block_row() const { return group_.item() / kLanes % kBlocksDown * Config::kBlockM; }
  AG_DEVICE u32 block_col() const { return group_.item() / kLanes / kBlocksDown * Config::kBlockN; }

  const Group& group_;
  Vec<Acc, kSums> sums_[kDown * kAcross];
};

// For 8-bit integers of any signedness, on an instruction that takes only signed ones. An unsigned x is
// (x ^ 0x80) - lowest, where both are read as signed and `lowest` is -128.
template <class Signed, bool kUnsignedA, bool kUnsignedB>
struct AnySignedness {
  template <class Words, class Sums>
  AG_DEVICE static Sums apply(const Group& group, const Words& a, const Words& b, const Sums& sums) {
    const Words lowest(0x80808080);
    if constexpr (kUnsignedA) {
      using Rest = AnySignedness<Signed, false, kUnsignedB>;
      return Rest::apply(group, a ^ lowest, b, sums) - Rest::apply(group, lowest, b, Sums(0));
    } else if constexpr (kUnsignedB) {
      return Signed::apply(group, a, b ^ lowest, sums) - Signed::apply(group, a, lowest, Sums(0));
    } else {
      return Signed::apply(group, a, b, sums);
    }
  }
};

}  // namespace anygemm::universal
