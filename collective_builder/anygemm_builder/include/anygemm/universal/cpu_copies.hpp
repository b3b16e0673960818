// Copy policies for a group of one work-item. A core's caches and out-of-order window do what registers do on
// a GPU, so `fetch` only notes where the slab is.
//
// An atom reads a stage in panels of kWidth rows, through a view with these members:
//   element(row, k);  across<N>(row, k): N rows at one k;  along<N>(row, k): N words from k on, in one row
// In a packed panel they give the stage's words, and k counts words. In one that is read in place k counts
// elements, and only that kind has `along`. kLaneByLane says that `across` takes an instruction for each
// lane.
#pragma once

#include "lookahead.hpp"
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

  AG_DEVICE Bits<Word> element(int row, i64 k) const {
    return Bits<Word>(data[row * kRowStride + k * kDepthStride]);
  }
  template <int N>
  AG_DEVICE Vec<Word, N> across(int row, i64 k) const {
    static_assert(kRowStride == 1);
    return load<N>(data + row + k * kDepthStride);
  }
};

// A packed panel of complex numbers. Each vector of them is kept as it is in registers: its real parts, and
// then its imaginary ones. So the atom need not take them apart every time that it reads them.
template <class Real, int kLanes, int kWidth>
struct PanelOfParts {
  const Complex<Real>* data;

  AG_DEVICE static void put(Complex<Real>* address, const ComplexVec<Real, kLanes>& values) {
    Real* const parts = reinterpret_cast<Real*>(address);
    store(parts, values.re), store(parts + kLanes, values.im);
  }
  AG_DEVICE Complex<Real> element(int row, i64 k) const {
    const Real* const real = parts_at(row / kLanes * kLanes, k) + row % kLanes;
    return {real[0], real[kLanes]};
  }
  template <int N>
  AG_DEVICE ComplexVec<Real, N> across(int row, i64 k) const {
    static_assert(N == kLanes);
    return {load<N>(parts_at(row, k)), load<N>(parts_at(row, k) + N)};
  }

 private:
  AG_DEVICE const Real* parts_at(int row, i64 k) const {
    return reinterpret_cast<const Real*>(data + row + k * kWidth);
  }
};

// The words after a packed row or panel. They take the overhang of its last vector, and keep its neighbours
// in different cache sets.
template <class Config, class Word>
constexpr int kSlack = greatest<int>(Config::kLanes, 64 / sizeof(Word));

// N words of an operand's window, from word `offset` of a line on. With kInside, the window has them all.
template <class Operand, class Staging, int N, bool kInside>
AG_DEVICE auto read_words(const typename Operand::Window& window, int line, int offset) {
  using Word = typename Staging::Word;
  using Plain = Window<typename Staging::Element, greatest(Operand::kAccess, 1)>;
  if constexpr (kInside && Operand::kAlongK && kSame<typename Operand::Window, Plain>) {
    const auto* const words = reinterpret_cast<const Word*>(window.address(line, offset * Staging::kPacking));
    return Staging::flipped(load<N>(words));
  } else {
    Piece<Operand, Staging, N> piece;
    piece.template load<kInside>(window, line, offset);
    return Staging::flipped(piece.words());
  }
}

// What a window keeps between its lines, if it has anything to keep.
template <class AnyWindow, int kLongest>
struct RunsOf {
  using Type = Nothing;
};
template <class AnyWindow, int kLongest>
  requires requires { typename AnyWindow::template Runs<kLongest>; }
struct RunsOf<AnyWindow, kLongest> {
  using Type = typename AnyWindow::template Runs<kLongest>;
};

// A panel of a convolution's windows. Only those that meet the padding are packed.
template <class Word, int kWidth, class Runs>
struct PanelOfRuns {
  const Runs* runs;
  const Word* origins[kWidth];
  bool is_packed[kWidth];

  struct Part {
    const Word* rows[kWidth];

    AG_DEVICE Bits<Word> element(int row, i64 k) const { return rows[row][k]; }
  };

  // Calls visit(panel, first k, end) for each run.
  template <class Visit>
  AG_DEVICE void each_part(Visit visit) const {
    AG_NO_UNROLL
    for (int run = 0, k = 0; run < runs->count; k += runs->starts[run++].count) {
      Part part;
      AG_UNROLL
      for (int row = 0; row < kWidth; ++row)
        part.rows[row] = origins[row] + (is_packed[row] ? 0 : runs->starts[run].offset - k);
      visit(part, k, k + runs->starts[run].count);
    }
  }
};

// Copies rows as they are. A's words are broadcast one by one, so rows that run along K need no transposing.
//
// A stage that has room for just one panel packs each as it is asked for. That one then stays in the
// first-level cache, and the next can be prefetched while it is multiplied.
template <class Config, class Operand, int kRows, int kWidth, class Staging = Widened<Config>>
struct PackRows : NotedSlab<Operand> {
  using Element = typename Staging::Element;
  using Word = typename Staging::Word;
  using NotedSlab<Operand>::NotedSlab;
  static constexpr int kLanes = Config::kLanes, kPacking = Staging::kPacking,
                       kPitch = Config::kTileK / kPacking + kSlack<Config, Word>;
  using Lines = typename Operand::Window;
  using Runs = typename RunsOf<Lines, Config::kTileK>::Type;
  static constexpr bool kOnDemand = kRows == kWidth, kKeepsRuns = !kSame<Runs, Nothing>;
  static constexpr bool kReadsRunsInPlace =
      kOnDemand && kKeepsRuns && Operand::kAccess && kSame<typename Operand::Element, Word>;

  struct Stage {
    alignas(64) mutable Word rows[kRows][kPitch];
    typename Operand::Window window;
    Runs runs;

    template <class Use>
    AG_DEVICE void with_panel(int first, Use use) const {
      if constexpr (kReadsRunsInPlace) {
        PanelOfRuns<Word, kWidth, Runs> panel{&runs};
        Lines(window).find_origins(first, panel.origins);
        AG_NO_UNROLL
        for (int row = 0; row < kWidth; ++row) {
          panel.is_packed[row] = !panel.origins[row];
          if (panel.is_packed[row]) pack(*this, first + row, rows[row]), panel.origins[row] = rows[row];
        }
        use(panel);
      } else {
        AG_NO_UNROLL
        for (int row = 0; kOnDemand && row < kWidth; ++row) pack(*this, first + row, rows[row]);
        use(PackedPanel<Word, kPitch, 1>{rows[kOnDemand ? 0 : first]});
      }
    }
    AG_DEVICE Lookahead lookahead(int first) const {
      constexpr int kLines = kOnDemand ? kWidth : 0;
      if constexpr (kKeepsRuns) {
        return {window.newest(first, kLines, runs), 0, kLines};
      } else {
        return {window, first, kLines};
      }
    }
  };

  AG_DEVICE void commit(Stage& stage) const {
    stage.window = this->window;
    if constexpr (kKeepsRuns) stage.window.find(stage.runs);
    AG_NO_UNROLL
    for (int row = 0; !kOnDemand && row < ceil_div(stage.window.lines, kWidth) * kWidth; ++row)
      pack(stage, row, stage.rows[row]);
  }

 private:
  AG_DEVICE static void pack(const Stage& stage, int row, Word* words) {
    const auto window = stage.window;
    Element* const line = reinterpret_cast<Element*>(words);
    const auto copy = [&](int offset, const auto run) AG_INLINE { copy_run(run, line + offset); };
    if constexpr (kKeepsRuns) {
      window.each_run(row, stage.runs, copy);
    } else {
      window.each_run(row, copy);
    }
    if constexpr (kPacking > 1) {
      AG_UNROLL
      for (int word = 0; word < Staging::kStep; ++word)
        store(line + window.length + word * kPacking, zeros<Element, kPacking>());
    }
  }

  template <class Run>
    requires kExpands<Run>
  AG_DEVICE static void copy_run(const Run run, Element* to) {
    AG_NO_UNROLL
    for (int k = 0; k < run.length; k += kLanes)
      store(to + k, promote<Element>(run.template load<kLanes>(0, k)));
  }

  // What overhangs a run is overwritten by the next.
  template <class Stored, int kAccess>
  AG_DEVICE static void copy_run(const Window<Stored, kAccess> run, Element* to) {
    const auto put = [&](int k, const auto values)
                         AG_INLINE { store(to + k, Staging::flipped(promote<Element>(values))); };
    int k = 0;
    if (run.remaining(0, 0) < kLanes) {
      AG_NO_UNROLL
      for (; k < run.length; k += kLanes) put(k, run.template load<kLanes>(0, k));
      return;
    }
    if constexpr (kPacking > 1 && kAccess && kSame<Stored, Element>) {
      for (; k + kLanes * kPacking <= run.length; k += kLanes * kPacking) {
        const auto words = load<kLanes>(reinterpret_cast<const Word*>(run.data + k));
        store(reinterpret_cast<Word*>(to + k), Staging::flipped(words));
      }
    }
    // The last vector ends where the run does, and so may overlap the one before.
    for (; k + kLanes < run.length; k += kLanes) put(k, run.template load_inside<kLanes>(0, k));
    put(run.length - kLanes, run.template load_inside<kLanes>(0, run.length - kLanes));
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
  static constexpr bool kInParts = kIsComplex<Word> && kWidth % kLanes == 0 && kDrainsEarly<Config>;
  using Parts = PanelOfParts<If<kSame<Word, c64>, f32, f64>, kLanes, kWidth>;

  struct Stage {
    alignas(64) Word panels[kRows / kWidth][Config::kTileK / kPacking * kWidth + kSlack<Config, Word>];
    const Window* fetched;  // by the time that this slab is multiplied, it is the next one

    template <class Use>
    AG_DEVICE void with_panel(int first, Use use) const {
      use(If<kInParts, Parts, PackedPanel<Word, 1, kWidth>>{panels[first / kWidth]});
    }
    AG_DEVICE Lookahead lookahead() const { return {*fetched, 0, fetched->lines}; }
  };

  AG_DEVICE void commit(Stage& stage) const {
    stage.fetched = &this->window;
    if constexpr (Operand::kAlongK) {
      transpose_into(stage, this->window);
    } else {
      copy_into(stage, this->window);
    }
  }

 protected:
  // A read that goes lane by lane, or that converts in software, is long. Unrolling a loop of them would add
  // seconds to the compile, and gain nothing.
  using Stored = typename Operand::Element;
  static constexpr bool kQuickToRead =
      Operand::kAccess && !kIsComplex<Stored> && !kSame<Stored, e4m3> && !kSame<Stored, e5m2>;

  // A few lines at a time: that many streams keep the prefetcher busy, and fill whole cache lines of a panel.
  AG_DEVICE static void copy_into(Stage& stage, const Window window) {
    constexpr int kStreams = 8;
    const int depth = padded_words(window.lines);
    for (int first_k = 0; first_k < depth; first_k += kStreams) {
      const int end_k = least(first_k + kStreams, depth);
      const bool whole_words = kPacking == 1 || end_k * kPacking <= window.lines;
      for (int row = 0; row < window.length; row += kWidth) {
        Word* panel = stage.panels[row / kWidth];
        const bool is_whole = whole_words && row + kVectors * kLanes <= window.length;
        // What overhangs kWidth is overwritten by the next k.
        for (int k = first_k; is_whole && k < end_k; ++k) {
          AG_UNROLL
          for (int i = 0; i < kWidth; i += kLanes)
            put(panel + k * kWidth + i, read(Constant<1>{}, window, k, row + i));
        }
        AG_NO_UNROLL
        for (int k = first_k; !is_whole && k < end_k; ++k) {
          AG_NO_UNROLL
          for (int i = 0; i < kWidth; i += kLanes) {
            const bool is_wanted = row + i < window.length;
            put(panel + k * kWidth + i,
                is_wanted ? read(Constant<0>{}, window, k, row + i) : zeros<Word, kLanes>());
          }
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
          for (int i = 0; i < kLanes; ++i)
            square[i] = row + i < window.lines ? read(inside, window, row + i, k) : zeros<Word, kLanes>();
        }
        transpose(square);
        AG_UNROLL
        for (int i = 0; i < kLanes; ++i) put(panel + (k + i) * kWidth, square[i]);
      };
      int k = 0;
      for (; kLanes * kPacking <= window.remaining(row + kLanes - 1, k * kPacking); k += kLanes)
        copy(Constant<1>{}, k);
      for (; k < padded_words(window.length); k += kLanes) copy(Constant<0>{}, k);
    }
  }

  AG_DEVICE static void put(Word* address, const Vec<Word, kLanes>& words) {
    if constexpr (kInParts) {
      Parts::put(address, words);
    } else {
      store(address, words);
    }
  }

  template <class Inside>
  AG_DEVICE static Vec<Word, kLanes> read(Inside, const Window& window, int line, int offset) {
    return read_words<Operand, Staging, kLanes, Inside::value>(window, line, offset);
  }

  AG_DEVICE static int padded_words(int depth) {
    return ceil_div(depth, kPacking * Staging::kStep) * Staging::kStep;
  }
};

// No copy at all, for an operand that is read too few times to repay one.
template <class Config, class Operand, int kRows, int kWidth, class Staging = Widened<Config>>
struct InPlace : NotedSlab<Operand> {
  using Acc = typename Config::Accumulator;
  using Window = typename Operand::Window;
  using NotedSlab<Operand>::NotedSlab;

  // Rows past the edge repeat the last one; what they add up to is never stored.
  template <bool kInside>
  struct Panel {
    static constexpr bool kAtEdge = !kInside, kLaneByLane = !kInside || !Operand::kAccess;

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
    AG_DEVICE auto along(int row, int k) const {
      static_assert(Operand::kAlongK);
      if (!kInside) row = least(row, window.lines - 1);
      if constexpr (N == 1) {
        return promote<Acc>(window.template load_inside<N>(row, k));
      } else {
        return read_words<Operand, Staging, N, true>(window.from(row, k), 0, 0);
      }
    }
  };

  struct Stage {
    Window window;

    template <class Use>
    AG_DEVICE void with_panel(int first, Use use) const {
      const Window rest = Operand::kAlongK ? window.from(first, 0) : window.from(0, first);
      if constexpr (Operand::kAlongK || kWidth % Config::kLanes) {  // each row gets an address of its own
        use(Panel<false>{rest});
      } else {
        rest.length >= kWidth ? use(Panel<true>{rest}) : use(Panel<false>{rest});
      }
    }
    AG_DEVICE Lookahead lookahead(int first) const { return {window, first, Operand::kAlongK ? kWidth : 0}; }
  };

  AG_DEVICE void commit(Stage& stage) const { stage.window = this->window; }
};

}  // namespace anygemm::universal
