// Numbers with half as many digits again as their float type has.
//
// The products that have to be exact are of factors so short that nothing is rounded. So no result depends on
// whether the device has a fused multiply-add, or on where a compiler chooses to use it.
#pragma once

#include "../math.hpp"

namespace anygemm::detail {

template <class T>
constexpr int kHeadBits = (kMantissaBits<T> + 1) / 2;
template <class T>
constexpr Unsigned<T> kHeadMask = ~Unsigned<T>(0) << (kMantissaBits<T> + 1 - kHeadBits<T>);

// The leading kHeadBits of x.
template <class T, int N>
AG_DEVICE Vec<T, N> head_of(const Vec<T, N>& x) {
  return bit_cast<T>(bit_cast<Unsigned<T>>(x) & kHeadMask<T>);
}

// The number head + tail, where the head has only kHeadBits.
template <class T, int N>
struct Precise {
  Vec<T, N> head, tail;

  AG_DEVICE Vec<T, N> rounded() const { return head + tail; }
};

template <class T, int N>
AG_DEVICE Precise<T, N> precise(const Vec<T, N>& x) {
  return {head_of(x), x - head_of(x)};
}

// For `small` well below `large`, unless that is zero.
template <class T, int N>
AG_DEVICE Precise<T, N> precise_sum(const Vec<T, N>& large, const Like<T, N>& small) {
  const Vec<T, N> head = head_of(large + small);
  return {head, large - head + small};
}

// A constant, from its nearest double and what that leaves out.
struct Digits {
  double nearest, rest;
};

template <class T, int N, const Digits& kDigits>
AG_DEVICE Precise<T, N> precise_constant() {
  constexpr T kHead =
      __builtin_bit_cast(T, __builtin_bit_cast(Unsigned<T>, T(kDigits.nearest)) & kHeadMask<T>);
  constexpr T kTail = kDigits.nearest - kHead + kDigits.rest;
  return {kHead, kTail};
}

// For |a| >= |b|, or an `a` of zero.
template <class T, int N>
AG_DEVICE Precise<T, N> operator+(const Precise<T, N>& a, const Precise<T, N>& b) {
  const Vec<T, N> tails = a.tail + b.tail, head = head_of(a.head + b.head + tails);
  return {head, a.head - head + b.head + tails};
}

template <class T, int N>
AG_DEVICE Precise<T, N> operator*(const Precise<T, N>& a, const Precise<T, N>& b) {
  return precise_sum(a.head * b.head, a.head * b.tail + a.tail * b.rounded());
}

}  // namespace anygemm::detail
