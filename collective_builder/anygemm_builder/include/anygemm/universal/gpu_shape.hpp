// The universal mainloop's parts for a group of many work-items, each with a small block of scalar sums.
#pragma once

#include "staging.hpp"

namespace anygemm::universal {

// The words in one 16-byte access to work-group memory.
template <class Word>
constexpr int kRunOf = 16 / sizeof(Word);

// Brings a slab of kRows rows through registers into a stage whose lines run across the rows.
template <class Config, class Operand, int kRows, class Staging = Widened<Config>>
class RegisterCopy {
  using Word = typename Staging::Word;
  static constexpr int kRun = kRunOf<Word>, kDepth = Config::kTileK / Staging::kPacking;
  static constexpr int kRuns = kRows * kDepth / kRun, kRunsPerItem = ceil_div(kRuns, Config::kItems);

 public:
  struct Stage {
    // The lines are padded, so that transposing stores miss each other's banks.
    alignas(16) Word lines[kDepth][kRows + kRun];
  };

  AG_DEVICE explicit RegisterCopy(const Group& group) : item_(group.item()) {}

  AG_DEVICE void fetch(const typename Operand::Window& window) {
    if (window.lines * window.length == kRows * Config::kTileK) {
      each_run([&](int i, int line, int offset)
                   AG_INLINE { held_[i].template load<true>(window, line, offset); });
    } else {
      each_run([&](int i, int line, int offset)
                   AG_INLINE { held_[i].template load<false>(window, line, offset); });
    }
  }

  AG_DEVICE void commit(Stage& stage) const {
    each_run([&](int i, int line, int offset) AG_INLINE {
      const Vec<Word, kRun> values = held_[i].words();
      if constexpr (Operand::kAlongK) {
        AG_UNROLL
        for (int k = 0; k < kRun; ++k) store(&stage.lines[offset + k][line], slice<1>(values, k));
      } else {
        store<kRun>(&stage.lines[line][offset], values);
      }
    });
  }

 private:
  template <class Visit>
  AG_DEVICE void each_run(Visit visit) const {
    // Along K, two neighbours share a 32-byte sector of a row; more would collide in the stage's banks.
    constexpr int kAcross = Operand::kAlongK ? 2 : kRows / kRun, kLines = Operand::kAlongK ? kRows : kDepth;
    AG_ASSUME(item_ < Config::kItems);
    AG_UNROLL
    for (int i = 0; i < kRunsPerItem; ++i) {
      const u32 run = item_ + i * Config::kItems;
      if (run < kRuns)
        visit(i, run / kAcross % kLines, (run % kAcross + run / (kAcross * kLines) * kAcross) * kRun);
    }
  }

  u32 item_;
  Piece<Operand, Staging, kRun> held_[kRunsPerItem];
};

// Whether the sink does so little with a row that moving the other rows up would take as long.
template <class Config>
constexpr bool kHasShortDrain = requires { requires Config::kHasShortDrain; };

// Each work-item's block is spread over the tile in runs, so that neighbours read adjacent words of a stage.
template <class Config, class Instruction = MultiplyAdd>
class ScalarAtom {
  using Acc = typename Config::Accumulator;
  static constexpr int kRunM = least(kRunOf<Acc>, Config::kBlockM),
                       kRunN = least(kRunOf<Acc>, Config::kBlockN);
  static constexpr int kDown = Config::kTileM / Config::kBlockM, kAcross = Config::kTileN / Config::kBlockN;
  // 32 neighbours that form a 4 x 8 patch read fewer distinct words than they would in a line.
  static constexpr int kPatch = kAcross % 8 == 0 ? 8 : kAcross;
  static constexpr int kRunsN = Config::kBlockN / kRunN;

 public:
  using Memory = Nothing;

  template <class Tile>
  AG_DEVICE ScalarAtom(const Group& group, Memory&, const Tile&)
      : row_(group.item() / kPatch % kDown * kRunM),
        col_((group.item() % kPatch + group.item() / (kPatch * kDown) * kPatch) * kRunN) {
    AG_UNROLL
    for (int i = 0; i < Config::kBlockM * kRunsN; ++i) acc_[i / kRunsN][i % kRunsN] = zeros<Acc, kRunN>();
  }

  // A short last slab is padded with zeros.
  template <class StageA, class StageB>
  AG_DEVICE void accumulate(const StageA& stage_a, const StageB& stage_b, int) {
#if AG_ON_CPU  // a CPU runs this shape mostly to test it, and unrolling would double its compile time
    AG_NO_UNROLL
#else
    AG_UNROLL
#endif
    for (int k = 0; k < Config::kTileK / Instruction::kPacking; ++k) {
      decltype(load<kRunN>(stage_b.lines[k])) b[kRunsN];
      AG_UNROLL
      for (int j = 0; j < kRunsN; ++j) b[j] = load<kRunN, kRunN>(&stage_b.lines[k][col(j)]);
      AG_UNROLL
      for (int first = 0; first < Config::kBlockM; first += kRunM) {
        const auto a = load<kRunM, kRunM>(&stage_a.lines[k][row(first)]);
        AG_UNROLL
        for (int i = 0; i < kRunM; ++i) {
          AG_UNROLL
          for (int j = 0; j < kRunsN; ++j)
            acc_[first + i][j] = Instruction::apply(a[i], b[j], acc_[first + i][j]);
        }
      }
    }
  }

  template <class Tile, class Sink>
  AG_DEVICE void drain(const Tile& tile, Sink& sink) {
    // The rows move up to the front of acc_, so the epilogue is compiled once for a step and no register is
    // indexed at run time.
    constexpr int kStep = kHasShortDrain<Config> ? kRunM : 1;
    AG_NO_UNROLL
    for (int first = 0; first < Config::kBlockM; first += kStep) {
      AG_UNROLL
      for (int i = 0; i < kStep; ++i) {
        Vec<Acc, Config::kBlockN> values;
        AG_UNROLL
        for (int j = 0; j < kRunsN; ++j) {
          splice(values, j * kRunN, acc_[i][j]);
          AG_UNROLL
          for (int next = i + kStep; next < Config::kBlockM; next += kStep)
            acc_[next - kStep][j] = acc_[next][j];
        }
        sink.take(Span<Tile, Config::kBlockN, kRunN, kAcross * kRunN>{tile, row(first) + i, col_}, values);
      }
    }
  }

 private:
  AG_DEVICE int row(int i) const { return row_ + i / kRunM * kDown * kRunM + i % kRunM; }
  AG_DEVICE int col(int run) const { return col_ + run * kAcross * kRunN; }

  int row_, col_;
  Vec<Acc, kRunN> acc_[Config::kBlockM][kRunsN];
};

}  // namespace anygemm::universal
