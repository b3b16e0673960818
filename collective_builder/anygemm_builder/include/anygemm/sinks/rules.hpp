// The rules by which a reduction combines values. Each has:
//   State<N>                 N running results, side by side
//   kNeutral                 a value that changes no result
//   of(values, positions)    the state of one value in each lane
//   merge(kept, other)       with kInOrder, the positions in `other` come after those in `kept`
//   result(state)
// A rule may add `fold`, if it has a quicker way to make one state of a work-item's span than merging lanes.
#pragma once

#include "../math.hpp"

namespace anygemm::rules {

template <class T>
AG_DEVICE constexpr T highest() {
  if constexpr (kIsFloat<T>) {
    return detail::kInfinity<T>;
  } else {
    return ~Unsigned<T>(0) >> kIsSigned<T>;
  }
}

template <class T>
AG_DEVICE constexpr T lowest() {
  if constexpr (kIsFloat<T>) {
    return -highest<T>();
  } else {
    return ~highest<T>();
  }
}

template <class T, int N>
struct Single {
  Vec<T, N> value;

  AG_DEVICE auto half(int which) const { return Single<T, N / 2>{slice<N / 2>(value, which * N / 2)}; }
};

template <class T, class U, int N>
struct alignas(2 * greatest(sizeof(T), sizeof(U))) alignas(Vec<T, N>) alignas(Vec<U, N>) Twofold {
  Vec<T, N> value;
  Vec<U, N> extra;

  AG_DEVICE auto half(int which) const {
    return Twofold<T, U, N / 2>{slice<N / 2>(value, which * N / 2), slice<N / 2>(extra, which * N / 2)};
  }
};

// One state from all the lanes of another.
template <class Rule, int N>
AG_DEVICE auto merge_lanes(const typename Rule::template State<N>& state) {
  if constexpr (N == 1) {
    return state;
  } else {
    auto left = state.half(0);
    Rule::merge(left, state.half(1));
    return merge_lanes<Rule, N / 2>(left);
  }
}

template <class Rule, int N>
AG_DEVICE auto neutral_state() {
  return Rule::of(Vec<typename Rule::Value, N>(Rule::kNeutral), Vec<typename Rule::Index, N>(0));
}

// The lowest lane, or with kHighest the highest. It is NaN only if all are.
template <bool kHighest, class T, int N>
AG_DEVICE Vec<T, 1> extreme_lane(const Vec<T, N>& values) {
  if constexpr (N == 1) {
    return values;
  } else {
    const Vec<T, N / 2> left = slice<N / 2>(values, 0), right = slice<N / 2>(values, N / 2);
    if constexpr (requires { native_fmin(left, right); }) {
      return extreme_lane<kHighest>(kHighest ? -native_fmin(-left, -right) : native_fmin(left, right));
    } else {
      const auto beats = kHighest ? right > left : right < left;
      return extreme_lane<kHighest>(select(beats | is_nan(left), right, left));
    }
  }
}

// What the rules with no positions share.
template <class T>
struct OfValues {
  using Value = T;
  using Index = i32;
  template <int N>
  using State = Single<T, N>;

  template <int N>
  AG_DEVICE static State<N> of(const Vec<T, N>& values, const Vec<Index, N>&) {
    return {values};
  }
  AG_DEVICE static Vec<T, 1> result(const State<1>& state) { return state.value; }
};

template <class T>
struct Sum : OfValues<T> {
  static constexpr T kNeutral{};

  template <bool kInOrder = false, int N>
  AG_DEVICE static void merge(Single<T, N>& kept, const Single<T, N>& other) {
    kept.value = kept.value + other.value;
  }
};

template <class T, bool kHighest>
struct Extreme : OfValues<T> {
  static constexpr T kNeutral = kHighest ? lowest<T>() : highest<T>();

  // Of two zeros, the sign that wins does not depend on their order.
  template <bool kInOrder = false, int N>
  AG_DEVICE static void merge(Single<T, N>& kept, const Single<T, N>& other) {
    const auto a = bit_cast<Unsigned<T>>(kept.value), b = bit_cast<Unsigned<T>>(other.value);
    const Vec<T, N> found = kHighest ? maximum(kept.value, other.value) : minimum(kept.value, other.value);
    kept.value = select(equal(kept.value, other.value), bit_cast<T>(kHighest ? a & b : a | b), found);
  }
};

// The first position of the extreme. A NaN beats any number, or with kSkipsNan loses to any.
template <class T, bool kHighest, class Index_, bool kSkipsNan_ = false>
struct Position {
  using Value = T;
  using Index = Index_;
  template <int N>
  using State = Twofold<T, Index, N>;
  static constexpr T kNeutral = Extreme<T, kHighest>::kNeutral;
  static constexpr bool kSkipsNan = kSkipsNan_;

  template <int N>
  AG_DEVICE static State<N> of(const Vec<T, N>& values, const Vec<Index, N>& positions) {
    return {values, positions};
  }

  template <bool kInOrder = false, int N>
  AG_DEVICE static void merge(State<N>& kept, const State<N>& other) {
    Mask<N> wins = beats(other.value, kept.value);
    if constexpr (!kInOrder) wins = wins | (~beats(kept.value, other.value) & (other.extra < kept.extra));
    kept = {select(wins, other.value, kept.value), select(wins, other.extra, kept.extra)};
  }

  // A running extreme with its position would be one long chain, which few warps cannot hide.
  template <class Span, int N>
  AG_DEVICE static State<1> fold(const Vec<T, N>& values, Index first) {
    Vec<T, 1> best = extreme_lane<kHighest>(values);
    int offset = Span::offset(N - 1);
    AG_UNROLL
    for (int lane = N - 2; lane >= 0; --lane) offset = values[lane] == best[0] ? Span::offset(lane) : offset;
    if (!kSkipsNan && any(is_nan(values))) {
      AG_UNROLL
      for (int lane = N - 1; lane >= 0; --lane) {
        if (values[lane] != values[lane]) best = values[lane], offset = Span::offset(lane);
      }
    }
    return {best, first + offset};
  }

  // Turns a position along one axis into one among all the axes that are reduced.
  AG_DEVICE static void place(State<1>& state, i64 weight, i64 rest) {
    state.extra = Index(state.extra[0] * weight + rest);
  }
  AG_DEVICE static Vec<Index, 1> result(const State<1>& state) { return state.extra; }

 private:
  template <int N>
  AG_DEVICE static Mask<N> beats(const Vec<T, N>& a, const Vec<T, N>& b) {
    if constexpr (kSkipsNan) return kHighest ? a > b : a < b;
    return ~(kHighest ? a <= b : a >= b) & ~is_nan(b);
  }
};

// The state is the highest value, and the sum of exp(x - that).
template <class T>
struct LogSumExp {
  using Value = T;
  using Index = i32;
  template <int N>
  using State = Twofold<T, T, N>;
  static constexpr T kNeutral = lowest<T>();

  template <int N>
  AG_DEVICE static State<N> of(const Vec<T, N>& values, const Vec<Index, N>&) {
    return {values, T(1)};
  }

  // Infinities of one sign count as equal. A NaN reaches the sum, and stays there.
  template <bool kInOrder = false, int N>
  AG_DEVICE static void merge(State<N>& kept, const State<N>& other) {
    const Mask<N> rises = other.value > kept.value;
    const Vec<T, N> gap = select(equal(other.value, kept.value), Vec<T, N>(0), abs(other.value - kept.value));
    kept.extra = multiply_add(select(rises, kept.extra, other.extra), decay(-gap),
                              select(rises, other.extra, kept.extra));
    kept.value = select(rises, other.value, kept.value);
  }

  template <class Span, int N>
  AG_DEVICE static State<1> fold(const Vec<T, N>& values, Index) {
    const Vec<T, 1> top = extreme_lane<true>(values);
    const T shift = select(abs(top) < highest<T>(), top, 0)[0];
    // If the top is infinite the sum plays no part, but it must still tell whether there was a NaN.
    const Vec<T, 1> sum = sum_lanes(decay(values - shift));
    return {top, select(sum > T(N), Vec<T, 1>(N), sum)};
  }

  AG_DEVICE static Vec<T, 1> result(const State<1>& state) { return state.value + log(state.extra); }

 private:
  template <int N>
  AG_DEVICE static Vec<T, N> decay(const Vec<T, N>& x) {
    if constexpr (requires { native_exp2(x); }) {
      return native_exp2(x * detail::kLog2E<T>);
    } else {
      return exp(x);
    }
  }
};

}  // namespace anygemm::rules
