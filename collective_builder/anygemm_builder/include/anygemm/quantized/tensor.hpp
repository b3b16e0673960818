// A quantised matrix in memory, and the windows that expand it. model/quantized.py has the layout.
#pragma once

#include "../kernel.hpp"
#include "encoding.hpp"

namespace anygemm {

template <class Encoding>
struct QuantizedMatrix {
  static constexpr int kPanel = Encoding::kPanel;

  u8* data;
  i64 padded_rows, length;
  i64 words, blocks;                                         // in a row
  i64 codes_at, scales_at, zeros_at, offsets_at, places_at;  // in bytes

  AG_DEVICE CodeHeader* header() const { return reinterpret_cast<CodeHeader*>(data); }

  AG_DEVICE u32* word(u32 row, u32 index) const {
    return reinterpret_cast<u32*>(data + codes_at) + (row / kPanel * words + index) * kPanel + row % kPanel;
  }

  // Each row has its own factors, even where a block spans several. Those of neighbouring rows are adjacent.
  template <class T>
  AG_DEVICE T* factor(i64 plane_at, u32 row, u32 block) const {
    T* const plane = reinterpret_cast<T*>(data + plane_at);
    return plane + (kPanel == 1 ? block * padded_rows + row
                                : (row / kPanel * blocks + block) * kPanel + row % kPanel);
  }

  // For N rows of one panel.
  template <int N>
  AG_DEVICE StoredFactors<Encoding, N> factors(u32 row, u32 column) const {
    const u32 block = column / Encoding::kBlock;
    StoredFactors<Encoding, N> found{};
    found.scale = load<N>(factor<typename Encoding::Scale>(scales_at, row, block));
    if constexpr (Encoding::kHasZero)
      found.zero = load<N>(factor<typename Encoding::Zero>(zeros_at, row, block));
    if constexpr (Encoding::kHasOffset)
      found.offset = load<N>(factor<typename Encoding::Offset>(offsets_at, row, block));
    return found;
  }

  // The slow way, which any element can take.
  AG_DEVICE f32 weight(u32 row, u32 column) const {
    if constexpr (Encoding::kReordered) column = reinterpret_cast<const u32*>(data + places_at)[column];
    const u32 code =
        *word(row, column / Encoding::kPerWord) >> Encoding::shift_of(column % Encoding::kPerWord);
    const auto value = Encoding::values(Vec<u32, 1>(code), 0, header());
    return Encoding::weights(value, factors<1>(row, column).widened(header()))[0];
  }
};

// N neighbouring codes of one block, as they came from memory. A GPU need not wait for them until they are
// expanded.
template <class Encoding, int N>
struct CodeRun {
  static constexpr int kPerWord = Encoding::kPerWord, kWords = ceil_div(N, kPerWord);

  Vec<u32, kWords> words;
  StoredFactors<Encoding, 1> factors;
  const CodeHeader* header;
  u32 shift;  // of the first code, if the run is only part of a word
  int count;  // how many of them exist

  AG_DEVICE Vec<f32, N> expanded() const {
    const Factors<1> one = factors.widened(header);
    return padded(Encoding::weights(values(), Factors<N>{one.scale[0], one.zero[0], one.offset[0]}));
  }

  AG_DEVICE Vec<f32, N> values() const {
    Vec<u32, N> spread = zeros<u32, N>(), shifts = zeros<u32, N>();
    each_lane(count_to<N>(), [&](int lane) AG_INLINE {
      spread.set(lane, words[lane / kPerWord] >> (N < kPerWord ? shift : 0));
      shifts.set(lane, Encoding::shift_of(lane % kPerWord));
    });
    return Encoding::values(spread >> shifts, 0, header);
  }

  AG_DEVICE Vec<f32, N> padded(const Vec<f32, N>& all) const {
    return count >= N ? all : select(lane_numbers<N>() < count, all, 0);
  }
};

// What is held in place of a run where each element has to be found by itself.
template <int N>
struct ExpandedRun {
  Vec<f32, N> weights;

  AG_DEVICE Vec<f32, N> expanded() const { return weights; }
};

// A window whose lines are the matrix's rows, or with kTurned its columns. `hold` only starts the loads, and
// `load` also expands. Except on a CPU, a run of N starts at a multiple of N.
template <class Encoding_, bool kTurned>
struct QuantizedWindow {
  using Encoding = Encoding_;
  static constexpr bool kExpands = true;

  template <int N>
  static constexpr bool kHasRuns = !kTurned && !Encoding::kReordered && Encoding::kBlock % N == 0;

  template <int N>
  using Held = If<kHasRuns<N>, CodeRun<Encoding, N>, ExpandedRun<N>>;

  QuantizedMatrix<Encoding> matrix;
  u32 first_line, first;
  int lines, length;

  AG_DEVICE int remaining(int line, int offset) const { return line < lines ? length - offset : 0; }

  AG_DEVICE QuantizedWindow line(int index) const {
    return {matrix, first_line + index, first, index < lines, length};
  }

  template <class Visit>
  AG_DEVICE void each_run(int index, Visit visit) const {
    visit(0, line(index));
  }

  // With kInside, the caller knows that the window has all N elements.
  template <int N, bool kInside>
  AG_DEVICE Held<N> hold(int line, int offset) const {
    const int count = kInside ? N : remaining(line, offset);
    if constexpr (kHasRuns<N>) {
      // A run that is outside the window reads the matrix's first one, which saves a branch.
      const u32 row = count > 0 ? first_line + line : 0, column = count > 0 ? first + offset : 0;
      constexpr int kPerWord = Encoding::kPerWord, kWords = Held<N>::kWords;
      const u32* const word = matrix.word(row, column / kPerWord);
      Held<N> run{{},
                  matrix.template factors<1>(row, column),
                  matrix.header(),
                  Encoding::shift_of(column % kPerWord),
                  count};
      if constexpr (Encoding::kPanel == 1) {
        run.words = anygemm::load<kWords, kWords>(word);
      } else {
        run.words = zeros<u32, kWords>();
        each_lane(count_to<kWords>(), [&](int i) AG_INLINE { run.words.set(i, word[i * Encoding::kPanel]); });
      }
      return run;
    } else {
      return {one_by_one<N>(line, offset, count)};
    }
  }

  template <int N>
  AG_DEVICE Vec<f32, N> load(int line, int offset) const {
    if (AG_SIMD && (first + offset) % N) return one_by_one<N>(line, offset, remaining(line, offset));
    return hold<N, false>(line, offset).expanded();
  }

  template <int N>
  AG_DEVICE Vec<f32, N> load_inside(int line, int offset) const {
    return load<N>(line, offset);
  }

 private:
  // The elements move down through the lanes, so the loop is compiled once and indexes no register.
  template <int N>
  AG_DEVICE Vec<f32, N> one_by_one(int line, int offset, int count) const {
    Vec<f32, N> weights = zeros<f32, N>();
    AG_NO_UNROLL
    for (int i = least(count, N) - 1; i >= 0; --i) {
      const u32 across = first_line + line, along = first + offset + i;
      const Vec<f32, N> next(kTurned ? matrix.weight(along, across) : matrix.weight(across, along));
      weights = lanes_from<N - 1>(next, weights, count_to<N>());
    }
    return weights;
  }
};

// A batch of quantised matrices. It serves wherever a Tensor is read: in a StridedOperand, or as the source
// of a helper pass.
template <class Encoding_, bool kTurned, int kBatchRank>
struct QuantizedTensor {
  using Encoding = Encoding_;
  using Element = f32;
  using Window = QuantizedWindow<Encoding, kTurned>;
  static constexpr int kAccess = 0;

  struct Lines : QuantizedMatrix<Encoding> {
    AG_DEVICE Window window(Range across, Range along) const {
      return {*this, u32(across.first), u32(along.first), across.count, along.count};
    }
  };

  Lines first;
  i64 batch_strides[kBatchRank];  // in bytes

  AG_DEVICE Lines matrix(const Tile<kBatchRank>& tile) const {
    Lines found = first;
    AG_UNROLL
    for (int axis = 0; axis < kBatchRank; ++axis) found.data += tile.batch[axis] * batch_strides[axis];
    return found;
  }

  AG_DEVICE Window window(const Tile<kBatchRank>& tile) const {
    return matrix(tile).window(tile.rows, tile.cols);
  }
};

// A plain tensor with its columns in the order in which a quantised matrix stores its own. The other operand
// is copied from this once, and the product then has no columns to look up.
template <class Tensor>
struct ReorderedTensor : Tensor {
  using Element = typename Tensor::Element;
  static constexpr int kAccess = 0;

  const u32* order;

  struct Window : anygemm::Window<Element, Tensor::kAccess> {
    const u32* order;

    template <int N>
    AG_DEVICE Vec<Element, N> load(int line, int offset) const {
      Vec<Element, N> found = zeros<Element, N>();
      each_lane(count_to<N>(), [&](int i) AG_INLINE {
        if (i < this->remaining(line, offset))
          found.set(i, anygemm::load<1>(this->address(line, order[offset + i]))[0]);
      });
      return found;
    }

    template <int N>
    AG_DEVICE Vec<Element, N> load_inside(int line, int offset) const {
      return load<N>(line, offset);
    }
  };

  template <class Tile>
  AG_DEVICE Window window(const Tile& tile) const {
    return {this->matrix(tile).window(tile.rows, {0, tile.cols.count}), order + tile.cols.first};
  }
};

}  // namespace anygemm
