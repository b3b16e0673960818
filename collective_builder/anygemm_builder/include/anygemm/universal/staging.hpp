// How a piece of an operand, once it is loaded, becomes what an atom takes from its stage.
#pragma once

#include "mainloop.hpp"

namespace anygemm::universal {

// A stage holds words. Each is kPacking elements of one row that are neighbours along K, the first in the
// lowest bits. Past the end of K a word is padded with zeros. On a CPU, so is a whole step of kStep words;
// and with kFlipped, the highest bit of each 8-bit element is flipped.
template <class T, int kPacking_ = 1, int kStep_ = 1, bool kFlipped = false>
struct Staged {
  static constexpr int kPacking = kPacking_, kStep = kStep_, kBytes = kPacking * sizeof(T);
  using Element = T;
  using Word = If<kPacking == 1, T, If<kBytes == 2, u16, If<kBytes == 4, u32, u64>>>;

  // For elements or for words.
  template <class Either, int N>
  AG_DEVICE static Vec<Either, N> flipped(const Vec<Either, N>& values) {
    if constexpr (kFlipped) return values ^ Either(0x8080808080808080);
    return values;
  }
};

// The default, for atoms that multiply in the accumulator's type.
template <class Config>
using Widened = Staged<typename Config::Accumulator>;

// N adjacent elements of a window's line, still as they came from memory.
template <class Operand, int N>
struct LoadedRun {
  Vec<typename Operand::Element, N> values;

  template <bool kInside>
  AG_DEVICE void load(const typename Operand::Window& window, int line, int offset) {
    if constexpr (kInside) {
      values = window.template load_inside<N>(line, offset);
    } else {
      values = window.template load<N>(line, offset);
    }
  }

  AG_DEVICE const auto& elements() const { return values; }
};

template <class Operand, int N>
  requires(kExpands<typename Operand::Window> && !AG_SIMD)
struct LoadedRun<Operand, N> {
  typename Operand::Window::template Held<N> codes;

  template <bool kInside>
  AG_DEVICE void load(const typename Operand::Window& window, int line, int offset) {
    codes = window.template hold<N, kInside>(line, offset);
  }

  AG_DEVICE Vec<f32, N> elements() const { return codes.expanded(); }
};

// The elements of N adjacent words in one line of an operand's window, still as they came from memory. Here
// `line` and `offset` count words wherever they run along K.
template <class Operand, class Staging, int N>
class Piece {
  static constexpr int kPacking = Staging::kPacking;
  using Window = typename Operand::Window;
  using Element = typename Staging::Element;
  using Word = typename Staging::Word;

 public:
  // With kInside, the caller knows that the window has all of the piece's elements.
  template <bool kInside>
  AG_DEVICE void load(const Window& window, int line, int offset) {
    AG_UNROLL
    for (int part = 0; part < kPacking; ++part) {
      const int from_line = Operand::kAlongK ? line : line * kPacking + part;
      const int from = Operand::kAlongK ? offset * kPacking + part * N : offset;
      parts_[part].template load<kInside>(window, from_line, from);
    }
  }

  AG_DEVICE Vec<Word, N> words() const {
    if constexpr (kPacking == 1) {
      return promote<Element>(parts_[0].elements());
    } else if constexpr (Operand::kAlongK) {  // the elements are already in the order of the words' bits
      struct {
        Vec<Element, N> parts[kPacking];
      } converted;
      AG_UNROLL
      for (int part = 0; part < kPacking; ++part)
        converted.parts[part] = promote<Element>(parts_[part].elements());
      return __builtin_bit_cast(Vec<Word, N>, converted);
    } else {
      Vec<Word, N> words = zeros<Word, N>();
      AG_UNROLL
      for (int part = 0; part < kPacking; ++part) {
        const auto bits = bit_cast<Unsigned<Element>>(promote<Element>(parts_[part].elements()));
        words = words | c_cast<Word>(bits) << Word(8 * sizeof(Element) * part);
      }
      return words;
    }
  }

 private:
  LoadedRun<Operand, N> parts_[kPacking];
};

// The instruction of the plain atoms. Another one takes the words that its atom's record asks for.
struct MultiplyAdd {
  static constexpr int kPacking = 1;

  template <class Acc, int N>
  AG_DEVICE static Vec<Acc, N> apply(const Like<Acc, N>& a, const Vec<Acc, N>& b, const Vec<Acc, N>& sums) {
    return multiply_add(b, a, sums);
  }
};

}  // namespace anygemm::universal
