// Loads and stores of only the first lanes of a SIMD register. They take one half of it after another, so 16
// lanes need four tests, and touch no memory past the last element.
#pragma once

#include "vec.hpp"

namespace anygemm {

// Lanes kFirst and on, of `low` followed by `high`. There are as many as there are indices.
template <int kFirst, class T, int N, int... kLane>
AG_DEVICE auto lanes_from(const Vec<T, N>& low, const Vec<T, N>& high, Indices<kLane...> indices) {
  Vec<T, sizeof...(kLane)> result;
  if constexpr (kIsComplex<T>) {
    result = {lanes_from<kFirst>(low.re, high.re, indices), lanes_from<kFirst>(low.im, high.im, indices)};
#if AG_SIMD
  } else if constexpr (N > 1 && sizeof...(kLane) > 1) {
    result.lanes = __builtin_shufflevector(low.lanes, high.lanes, kFirst + kLane...);
#endif
  } else {
    (result.set(kLane, (kFirst + kLane < N ? low : high)[(kFirst + kLane) % N]), ...);
  }
  return result;
}

// Here and in `store_first`, `count` is less than N, and may be negative. The other lanes read as zero.
template <int N, class T>
AG_DEVICE Vec<T, N> load_first(const T* address, int count) {
  if constexpr (N == 1) {
    return zeros<T, 1>();
  } else {
    constexpr int kHalf = N / 2;
    const int whole = count >= kHalf ? kHalf : 0;
    const Vec<T, kHalf> rest = load_first<kHalf>(address + whole, count - whole);
    if (whole) return lanes_from<0>(load<kHalf>(address), rest, count_to<N>());
    return lanes_from<0>(rest, zeros<T, kHalf>(), count_to<N>());
  }
}

template <class T, int N>
AG_DEVICE void store_first(T* address, int count, const Vec<T, N>& values) {
  if constexpr (N > 1) {
    constexpr int kHalf = N / 2;
    Vec<T, kHalf> rest = lanes_from<0>(values, values, count_to<kHalf>());
    if (count >= kHalf) {
      store(address, rest);
      rest = lanes_from<kHalf>(values, values, count_to<kHalf>());
      address += kHalf, count -= kHalf;
    }
    store_first(address, count, rest);
  }
}

}  // namespace anygemm
