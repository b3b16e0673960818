// How a CPU reads a quantised B that is stored in panels. One load gives a word of codes for each lane, so
// weights come out across the rows, as the atoms want them, with no transposing.
#pragma once

#include "../universal/cpu_copies.hpp"
#include "tensor.hpp"

namespace anygemm::universal {

// Some rows of a slab, from a multiple of the lanes on.
template <class Encoding_, int kLanes>
struct CodePanel {
  using Encoding = Encoding_;
  static constexpr int kPerWord = Encoding::kPerWord, kPanel = Encoding::kPanel;
  static constexpr bool kExpands = true;

  QuantizedMatrix<Encoding> matrix;
  u32 first_row, first_k;

  AG_DEVICE const u32* words(int row, int k) const {
    return matrix.word(first_row + row, (first_k + k) / kPerWord);
  }

  AG_DEVICE Factors<kLanes> factors(int row, int k) const {
    return matrix.template factors<kLanes>(first_row + row, first_k + k).widened(matrix.header());
  }

  // Each panel is a stream of its own, and the hardware would stop following it at the end of every page.
  AG_DEVICE static void prefetch(const u32* words) { AG_PREFETCH(0, words + kAheadWords); }

  // Calls visit(k, index of k in its word, weights) for each k of the slab, with kWidth vectors from `row`
  // on.
  template <int kWidth, class Visit>
  AG_DEVICE void each_k(int row, int depth, Visit visit) const {
    const u32* streams[kWidth];
    each_lane(count_to<kWidth>(), [&](int j) AG_INLINE { streams[j] = words(row + j * kLanes, 0); });
    AG_NO_UNROLL
    for (int k = 0; k < depth;) {
      Factors<kLanes> of_block[kWidth];
      each_lane(count_to<kWidth>(), [&](int j) AG_INLINE { of_block[j] = factors(row + j * kLanes, k); });
      const auto step = [&](int word_k, int index, u32 late_shift, u32 shift) AG_INLINE {
        Vec<f32, kLanes> weights[kWidth];
        each_lane(count_to<kWidth>(), [&](int j) AG_INLINE {
          const auto codes = load<kLanes>(streams[j] + u64(u32(word_k)) * (kPanel / kPerWord)) >> late_shift;
          weights[j] = Encoding::weights(Encoding::values(codes, shift, matrix.header()), of_block[j]);
        });
        visit(word_k + index, index, weights);
      };

      const int end = least<int>(depth, k + Encoding::kBlock - (first_k + k) % Encoding::kBlock);
      AG_NO_UNROLL
      for (; k + kPerWord <= end; k += kPerWord) {
        each_lane(count_to<kWidth>(), [&](int j) AG_INLINE {
          if (j * kLanes % kPanel == 0) prefetch(streams[j] + u64(u32(k)) * (kPanel / kPerWord));
        });
        each_lane(count_to<kPerWord>(),
                  [&](int index) AG_INLINE { step(k, index, 0, Encoding::shift_of(index)); });
      }
      AG_NO_UNROLL
      for (int index = 0; k + index < end; ++index) step(k, index, Encoding::shift_of(index), 0);
      k = end;
    }
  }

 private:
  static constexpr int kAheadWords = 384;
};

// The copy policy that leaves the codes where they are. The atom expands them for each panel of A.
template <class Config, class Operand, int kRows, int kWidth, class Staging = Widened<Config>>
struct ReadCodes : NotedSlab<Operand> {
  using Window = typename Operand::Window;
  using NotedSlab<Operand>::NotedSlab;

  struct Stage {
    Window window;

    template <class Use>
    AG_DEVICE void with_panel(int first, Use use) const {
      use(CodePanel<typename Window::Encoding, Config::kLanes>{window.matrix, window.first_line + first,
                                                               window.first});
    }
  };

  AG_DEVICE void commit(Stage& stage) const { stage.window = this->window; }
};

// The copy policy that expands a slab once, into the stage that PackPanels would fill.
template <class Config, class Operand, int kRows, int kWidth, class Staging = Widened<Config>>
struct ExpandPanels : PackPanels<Config, Operand, kRows, kWidth, Staging> {
  using Base = PackPanels<Config, Operand, kRows, kWidth, Staging>;
  using Base::Base;
  using Element = typename Staging::Element;
  using Word = typename Staging::Word;
  static constexpr int kLanes = Config::kLanes, kPacking = Staging::kPacking;

  AG_DEVICE void commit(typename Base::Stage& stage) const {
    const auto window = this->window;
    const CodePanel<typename Operand::Window::Encoding, kLanes> codes{window.matrix, window.first_line,
                                                                      window.first};
    stage.fetched = &this->window;
    for (int row = 0; row < ceil_div(window.lines, kWidth) * kWidth; row += kLanes) {
      Word* const column = stage.panels[row / kWidth] + row % kWidth;
      const int depth = row < window.lines ? window.length : 0;
      Vec<Word, kLanes> words = zeros<Word, kLanes>();
      if (depth) {
        codes.template each_k<1>(row, depth, [&](u32 k, int index, const auto& weights) AG_INLINE {
          words = with_element(words, index % kPacking, promote<Element>(weights[0]));
          Base::put(column + u64(k / kPacking) * kWidth, words);
        });
      }
      AG_NO_UNROLL
      for (int word = ceil_div(depth, kPacking); word < Base::padded_words(window.length); ++word)
        Base::put(column + word * kWidth, zeros<Word, kLanes>());
    }
  }

 private:
  // The first element of a word starts it afresh.
  AG_DEVICE static Vec<Word, kLanes> with_element(const Vec<Word, kLanes>& words, int place,
                                                  const Vec<Element, kLanes>& element) {
    if constexpr (kPacking == 1) {
      return element;
    } else {
      const auto bits = c_cast<Word>(bit_cast<Unsigned<Element>>(element));
      return place ? words | bits << Word(8 * sizeof(Element) * place) : bits;
    }
  }
};

}  // namespace anygemm::universal
