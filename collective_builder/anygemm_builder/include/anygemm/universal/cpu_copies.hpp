// Copy policies for a group of one work-item. A core's caches and out-of-order window do what registers do on
// a GPU, so `fetch` only notes where the slab is.
//
// An atom reads a stage in panels of kWidth rows, through a view with these members:
//   element(row, k);  across<N>(row, k): N rows at one k;  along<N>(row, k): N values of k in one row
// They give the stage's words, and k counts words. Only a panel that is read in place has `along`. One whose
// `across` takes an instruction for each lane says so with kLaneByLane.
#pragma once

#include "staging.hpp"

namespace anygemm::universal {

template <class Operand>
struct NotedSlab {
  typename Operand::Window window;

  AG_DEVICE explicit NotedSlab(const Group&) {}
  AG_DEVICE void fetch(const typename Operand::Window& next) { window = next; }
};

// A packed panel, whose word (row, k) is at row * kRowStride + k * kDepthStride.
template <class Word, int kRowStride, int kDepthStride>
struct PackedPanel {
  const Word* data;

  AG_DEVICE Bits<Word> element(int row, int k) const {
    return Bits<Word>(data[row * kRowStride + k * kDepthStride]);
  }
  template <int N>
  AG_DEVICE Vec<Word, N> across(int row, int k) const {
    static_assert(kRowStride == 1);
    return load<N>(data + row + k * kDepthStride);
  }
};

// The words after a packed row or panel. They take the overhang of its last vector, and keep its neighbours
// in different cache sets.
template <class Config, class Word>
constexpr int kSlack = greatest<int>(Config::kLanes, 64 / sizeof(Word));

// Copies rows as they are. A's words are broadcast one by one, so rows that run along K need no transposing.
template <class Config, class Operand, int kRows, int kWidth, class Staging = Widened<Config>>
struct PackRows : NotedSlab<Operand> {
  using Element = typename Staging::Element;
  using Word = typename Staging::Word;
  using NotedSlab<Operand>::NotedSlab;
  static constexpr int kLanes = Config::kLanes,
                       kPitch = Config::kTileK / Staging::kPacking + kSlack<Config, Word>;

  struct Stage {
    alignas(64) Word rows[kRows][kPitch];

    template <class Use>
    AG_DEVICE void with_panel(int first, Use use) const {
      use(PackedPanel<Word, kPitch, 1>{rows[first]});
    }
  };

  AG_DEVICE void commit(Stage& stage) const {
    const auto window = this->window;
    for (int row = 0; row < ceil_div(window.lines, kWidth) * kWidth; ++row) {
      Element* const line = reinterpret_cast<Element*>(stage.rows[row]);
      // What overhangs a run is overwritten by the next.
      window.each_run(row, [&](int first, const auto run) AG_INLINE {
        Element* const to = line + first;
        int k = 0;
        for (; kLanes <= run.remaining(0, k); k += kLanes)
          store(to + k, promote<Element>(run.template load_inside<kLanes>(0, k)));
        for (; k < run.length; k += kLanes) store(to + k, promote<Element>(run.template load<kLanes>(0, k)));
      });
      if constexpr (Staging::kPacking > 1) store(line + window.length, zeros<Element, Staging::kPacking>());
    }
  }
};

// Packs each panel as kWidth words for one k after another, which the atom reads as a single stream.
template <class Config, class Operand, int kRows, int kWidth, class Staging = Widened<Config>>
struct PackPanels : NotedSlab<Operand> {
  using Word = typename Staging::Word;
  using Window = typename Operand::Window;
  using NotedSlab<Operand>::NotedSlab;
  static constexpr int kLanes = Config::kLanes, kVectors = ceil_div(kWidth, kLanes),
                       kPacking = Staging::kPacking;

  struct Stage {
    alignas(64) Word panels[kRows / kWidth][Config::kTileK / kPacking * kWidth + kSlack<Config, Word>];

    template <class Use>
    AG_DEVICE void with_panel(int first, Use use) const {
      use(PackedPanel<Word, 1, kWidth>{panels[first / kWidth]});
    }
  };

  AG_DEVICE void commit(Stage& stage) const {
    if constexpr (Operand::kAlongK) {
      transpose_into(stage, this->window);
    } else {
      copy_into(stage, this->window);
    }
  }

 private:
  // A read that goes lane by lane, or that converts in software, is long. Unrolling a loop of them would add
  // seconds to the compile, and gain nothing.
  using Stored = typename Operand::Element;
  static constexpr bool kQuickToRead =
      Operand::kAccess && !kIsComplex<Stored> && !kSame<Stored, e4m3> && !kSame<Stored, e5m2>;

  // A few lines at a time: that many streams keep the prefetcher busy, and fill whole cache lines of a panel.
  AG_DEVICE static void copy_into(Stage& stage, const Window window) {
    constexpr int kStreams = 8;
    const int depth = ceil_div(window.lines, kPacking);
    for (int first_k = 0; first_k < depth; first_k += kStreams) {
      const int end_k = least(first_k + kStreams, depth);
      const bool whole_words = kPacking == 1 || end_k * kPacking <= window.lines;
      for (int row = 0; row < window.length; row += kWidth) {
        Word* panel = stage.panels[row / kWidth];
        const auto copy = [&](auto inside) AG_INLINE {
          for (int k = first_k; k < end_k; ++k) {
            AG_UNROLL
            for (int i = 0; i < kWidth; i += kLanes) {  // what overhangs kWidth is overwritten by the next k
              store(panel + k * kWidth + i, read(inside, window, k, row + i));
            }
          }
        };
        if (whole_words && row + kVectors * kLanes <= window.length) {
          copy(Constant<1>{});
        } else {
          copy(Constant<0>{});
        }
      }
    }
  }

  AG_DEVICE static void transpose_into(Stage& stage, const Window window) {
    static_assert(kWidth % kLanes == 0);
    for (int row = 0; row < ceil_div(window.lines, kWidth) * kWidth; row += kLanes) {
      Word* panel = stage.panels[row / kWidth] + row % kWidth;
      const auto copy = [&](auto inside, int k) AG_INLINE {
        Vec<Word, kLanes> square[kLanes];
        if constexpr (inside.value && kQuickToRead) {
          AG_UNROLL
          for (int i = 0; i < kLanes; ++i) square[i] = read(inside, window, row + i, k);
        } else {
          AG_NO_UNROLL
          for (int i = 0; i < kLanes; ++i) square[i] = read(inside, window, row + i, k);
        }
        transpose(square);
        AG_UNROLL
        for (int i = 0; i < kLanes; ++i) store(panel + (k + i) * kWidth, square[i]);
      };
      int k = 0;
      for (; kLanes * kPacking <= window.remaining(row + kLanes - 1, k * kPacking); k += kLanes)
        copy(Constant<1>{}, k);
      for (; k * kPacking < window.length; k += kLanes) copy(Constant<0>{}, k);
    }
  }

  template <class Inside>
  AG_DEVICE static Vec<Word, kLanes> read(Inside, const Window& window, int line, int offset) {
    Piece<Operand, Staging, kLanes> piece;
    piece.template load<Inside::value>(window, line, offset);
    return piece.words();
  }
};

// No copy at all, for an operand that is read too few times to repay one.
template <class Config, class Operand, int kRows, int kWidth>
struct InPlace : NotedSlab<Operand> {
  using Acc = typename Config::Accumulator;
  using Window = typename Operand::Window;
  using NotedSlab<Operand>::NotedSlab;

  // Rows past the edge repeat the last one; what they add up to is never stored.
  template <bool kInside>
  struct Panel {
    static constexpr bool kLaneByLane = !kInside || !Operand::kAccess;

    Window window;  // from the panel's first row on

    AG_DEVICE Bits<Acc> element(int row, int k) const {
      if (!kInside) row = least(row, (Operand::kAlongK ? window.lines : window.length) - 1);
      return promote<Acc>(load<1>(Operand::kAlongK ? window.address(row, k) : window.address(k, row)))[0];
    }
    template <int N>
    AG_DEVICE Vec<Acc, N> across(int row, int k) const {
      static_assert(!Operand::kAlongK);
      return promote<Acc>(kInside ? window.template load_inside<N>(k, row) : window.template load<N>(k, row));
    }
    template <int N>
    AG_DEVICE Vec<Acc, N> along(int row, int k) const {
      static_assert(Operand::kAlongK);
      return promote<Acc>(window.template load_inside<N>(kInside ? row : least(row, window.lines - 1), k));
    }
  };

  struct Stage {
    Window window;

    template <class Use>
    AG_DEVICE void with_panel(int first, Use use) const {
      const Window rest = Operand::kAlongK ? window.from(first, 0) : window.from(0, first);
      const int rows = Operand::kAlongK ? rest.lines : rest.length;
      kWidth == 1 || rows >= kWidth ? use(Panel<true>{rest}) : use(Panel<false>{rest});
    }
  };

  AG_DEVICE void commit(Stage& stage) const { stage.window = this->window; }
};

}  // namespace anygemm::universal
