// Mainloops hand on their accumulators in spans. A sink runs the epilogue on each, and puts the results away.
#pragma once

#include "tensor.hpp"

namespace anygemm {

// Values as they came from memory. Short ones stay packed, so that a GPU need not wait for them until they
// are used.
template <class T, int kLanes, int kRun>
struct Fetched {
  using Run = Vec<T, kRun>;
  using Word = If<(kRun > 1 && sizeof(Run) == 4 && !AG_SIMD), u32, Run>;

  Word words[kLanes / kRun];

  AG_DEVICE Vec<T, kLanes> values() const {
    Vec<T, kLanes> all;
    AG_UNROLL
    for (int run = 0; run < kLanes / kRun; ++run)
      splice(all, run * kRun, __builtin_bit_cast(Run, words[run]));
    return all;
  }
};

// kLanes elements of one row of a tile, in runs of kRun adjacent columns that start kPitch columns apart.
// It may reach past the tile's edge: there loads give zero and stores do nothing.
template <class Tile, int kLanes_, int kRun_ = kLanes_, int kPitch_ = kRun_>
struct Span {
  static constexpr int kLanes = kLanes_, kRun = kRun_, kPitch = kPitch_;

  const Tile& tile;
  int row, col;

  AG_DEVICE static constexpr int offset(int lane) { return lane / kRun * kPitch + lane % kRun; }

  AG_DEVICE Vec<i64, 1> batch_index() const { return tile.flat_batch; }
  AG_DEVICE Vec<i64, 1> row_index() const { return tile.rows.first + row; }
  AG_DEVICE Vec<i64, kLanes> col_index() const { return c_cast<i64>(offsets()) + (tile.cols.first + col); }

  // col_index() < bound, with one 64-bit operation in place of one for each lane.
  AG_DEVICE Mask<kLanes> col_below(const Vec<i64, 1>& bound) const {
    const i64 first = tile.cols.first + col;
    return offsets() < i32(bound[0] <= first ? 0 : least<i64>(bound[0] - first, offset(kLanes)));
  }

  // col_index() == index, likewise.
  AG_DEVICE Mask<kLanes> col_is(const Vec<i64, 1>& index) const {
    const u64 distance = u64(index[0]) - (tile.cols.first + col);
    return equal(offsets(), i32(least<u64>(distance, offset(kLanes))));
  }

  // Whether any of the columns is below the bound; and whether any is not.
  AG_DEVICE bool starts_below(const Vec<i64, 1>& bound) const { return tile.cols.first + col < bound[0]; }
  AG_DEVICE bool reaches(const Vec<i64, 1>& bound) const {
    return tile.cols.first + col + offset(kLanes - 1) >= bound[0];
  }

  template <class T>
  using Fetched = anygemm::Fetched<T, kLanes, kRun>;

  template <class Tensor>
  AG_DEVICE auto fetch(const Tensor& tensor) const {
    using Result = Fetched<typename Tensor::Element>;
    Result result;
    const auto read = [&](const auto& window, auto inside) AG_INLINE {
      AG_UNROLL
      for (int lane = 0; lane < kLanes; lane += kRun) {
        const int at = col + offset(lane);
        using Word = typename Result::Word;
        if constexpr (decltype(inside)::value && kSame<Word, u32> && Tensor::kAccess >= kRun) {
          result.words[lane / kRun] = *reinterpret_cast<const Word*>(window.address(row, at));
        } else {
          const auto run =
              inside.value ? window.template load_inside<kRun>(row, at) : window.template load<kRun>(row, at);
          result.words[lane / kRun] = __builtin_bit_cast(Word, run);
        }
      }
    };
    // One test for all runs lets their loads be in flight together.
    constexpr bool kPadded = requires { requires Tensor::kPadded; };
    const auto window = tensor.window(tile);
    const bool is_inside = kPadded || window.remaining(row, col) > offset(kLanes - 1);
    is_inside ? read(window, Constant<1>{}) : read(window, Constant<0>{});
    return result;
  }

  // For a tensor that is the same all along a row.
  template <class Tensor>
  AG_DEVICE auto fetch_one(const Tensor& tensor) const {
    return tensor.window(tile).template load<1>(row, 0);
  }

  template <class Tensor, class T>
  AG_DEVICE void store(const Tensor& tensor, const Vec<T, kLanes>& values) const {
    const auto line = tensor.window(tile).line(row);
    AG_UNROLL
    for (int lane = 0; lane < kLanes; lane += kRun)
      line.store(0, col + offset(lane), slice<kRun>(values, lane));
  }

 private:
  AG_DEVICE static Vec<i32, kLanes> offsets() {
    Vec<i32, kLanes> result = zeros<i32, kLanes>();
    AG_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) result.set(lane, offset(lane));
    return result;
  }
};

// The sink of a helper pass that does its own writing.
struct NoSink {
  using Shared = Nothing;

  template <class... Args>
  AG_DEVICE explicit NoSink(const Args&...) {}
  template <class... Args>
  AG_DEVICE void end_tile(const Args&...) const {}
};

// Writes each output of the epilogue to its tensor.
template <class Params, class Epilogue>
class Store : public NoSink {
 public:
  template <class Group>
  AG_DEVICE Store(const Params& params, const Group&, Shared&) : params_(params) {}

  // Takes the values of one output.
  template <class Span, class Tensor, class Values>
  AG_DEVICE void put(const Span& span, const Tensor& tensor, const Values& values) const {
    span.store(tensor, values);
  }

  // `inputs` may have been fetched well before.
  template <class Span, class Acc, class Inputs>
  AG_DEVICE void take(const Span& span, const Vec<Acc, Span::kLanes>& acc, const Inputs& inputs) const {
    Epilogue::apply(params_, span, acc, inputs, [&](auto, const auto& tensor, const auto& values) AG_INLINE {
      span.store(tensor, values);
    });
  }

  template <class Span, class Acc>
  AG_DEVICE void take(const Span& span, const Vec<Acc, Span::kLanes>& acc) const {
    take(span, acc, Epilogue::fetch(params_, span));
  }

  // Where the first output of a tile goes, for a mainloop that prefetches it.
  template <class Tile>
    requires requires(Params params, Tile tile) { params.out0.window(tile); }
  AG_DEVICE auto destination(const Tile& tile) const {
    return params_.out0.window(tile);
  }

 protected:
  AG_DEVICE explicit Store(const Params& params) : params_(params) {}

  const Params& params_;
};

}  // namespace anygemm
