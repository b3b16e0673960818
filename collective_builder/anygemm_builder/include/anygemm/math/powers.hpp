// Powers, roots and logarithms to base 2 and 10. Each is exact whenever its true result is a float.
#pragma once

#include "precise.hpp"

namespace anygemm {

namespace detail {

inline constexpr Digits kPreciseLn2{0.6931471805599453, 2.3190468138462996e-17};
inline constexpr Digits kPreciseLog2E{1.4426950408889634, 2.0355273740931033e-17};
inline constexpr Digits kPreciseLog10Of2{0.3010299956639812, -2.8037281277851704e-18};
inline constexpr Digits kPreciseThird{0.3333333333333333, 1.850371707708594e-17};

// Beyond this, a power of two has overflowed or vanished.
template <class T>
constexpr T kExponentLimit = kExponentBias<T> + kMantissaBits<T> + 3;

// For a positive, finite x. ln(m) = 2 atanh(s), where s = (m - 1) / (m + 1).
template <class T, int N>
AG_DEVICE Precise<T, N> precise_log2(const Vec<T, N>& x) {
  const auto [mantissa, exponent] = decompose(x, kRootHalf<T>);
  const Vec<T, N> above = mantissa - 1, below = mantissa + 1, inverse = Vec<T, N>(1) / below;
  const Vec<T, N> head = head_of(above * inverse), below_tail = mantissa - (head_of(below) - 1);
  const Precise<T, N> s{head, (above - head * head_of(below) - head * below_tail) * inverse}, square = s * s;

  // atanh(s) / s = 1 + s^2 (1/3 + the rest). Only the rest is small enough for plain arithmetic.
  const Vec<T, N> z = square.rounded();
  const Vec<T, N> rest = z * polynomial<AtanhSeries, kSame<T, f32> ? 7 : 13, 2>(z) * T(0.5f);
  const Precise<T, N> series = precise_constant<T, N, kPreciseThird>() + Precise<T, N>{rest, 0};
  const Precise<T, N> log = Precise<T, N>{s.head * 2, s.tail * 2} * (Precise<T, N>{1, 0} + square * series);
  return Precise<T, N>{exponent, 0} + log * precise_constant<T, N, kPreciseLog2E>();
}

// 2^x, rounded once unless it is subnormal.
template <class T, int N>
AG_DEVICE Vec<T, N> precise_exp2(const Precise<T, N>& x) {
  const Mask<N> in_range = abs(x.head) < kExponentLimit<T>;
  const Vec<T, N> head = select(in_range, x.head, with_sign_of(x.head, Vec<T, N>(kExponentLimit<T>)));
  const Vec<T, N> tail = select(in_range, x.tail, 0), whole = rint(head + tail);
  const Precise<T, N> z = precise_sum(head - whole, tail) * precise_constant<T, N, kPreciseLn2>(), one{1, 0};

  // exp(z) = 1 + z (1 + z (1/2 + the rest)).
  const Vec<T, N> rest = z.rounded() * polynomial<ExpSeries, kSame<T, f32> ? 10 : 16, 3>(z.rounded());
  const Precise<T, N> mantissa = one + z * (one + z * precise_sum(Vec<T, N>(0.5f), rest));
  return scaled_by_two(mantissa.rounded(), c_cast<Signed<T>>(c_cast<i32>(whole)));
}

// This tests the bits, because Intel's compiler merges the two comparisons of floats into one test that is
// wrong for negative subnormals.
template <class T, int N>
AG_DEVICE Mask<N> is_finite_and_not_zero(const Vec<T, N>& x) {
  return bit_cast<Unsigned<T>>(abs(x)) - 1 < __builtin_bit_cast(Unsigned<T>, kInfinity<T>) - 1;
}

}  // namespace detail

template <class T, int N>
AG_DEVICE Vec<T, N> exp2(const Vec<T, N>& x) {
  using namespace detail;
  constexpr T kLn2 = kPreciseLn2.nearest;
  const Vec<T, N> limited = clamp(x, kExponentLimit<T>),
                  whole = select(is_nan(x), zeros<T, N>(), rint(limited));
  const Vec<T, N> mantissa = polynomial<ExpSeries, kSame<T, f32> ? 8 : 14>((limited - whole) * kLn2);
  return scaled_by_two(mantissa, c_cast<Signed<T>>(c_cast<i32>(whole)));
}

template <class T, int N>
AG_DEVICE Vec<T, N> log2(const Vec<T, N>& x) {
  using namespace detail;
  const auto [mantissa, exponent] = decompose(x, kRootHalf<T>);
  return logarithm_or_limit(x, multiply_add(log_near_one(mantissa), kLog2E<T>, exponent));
}

template <class T, int N>
AG_DEVICE Vec<T, N> log10(const Vec<T, N>& x) {
  using namespace detail;
  return logarithm_or_limit(x, (precise_log2(x) * precise_constant<T, N, kPreciseLog10Of2>()).rounded());
}

// With the special cases of C's pow.
template <class T, int N>
AG_DEVICE Vec<T, N> power(const Vec<T, N>& x, const Vec<T, N>& y) {
  using namespace detail;
  constexpr T kHugeExponent = 1e30f;  // it acts as any larger one does, and its products are finite
  const Vec<T, N> usual = precise_exp2(precise(clamp(y, kHugeExponent)) * precise_log2(abs(x)));
  const Vec<T, N> limit = select(equal(x, 0) ^ (y < 0), zeros<T, N>(), kInfinity<T>);
  const Mask<N> ordinary = is_finite_and_not_zero(x), whole = equal(rint(y), y);
  const Vec<T, N> size = select(ordinary, usual, limit), half = y * T(0.5f);

  // A negative number has a real power only if y is whole, and then the parity of y gives the sign.
  const Vec<T, N> result = select(whole & ~equal(rint(half), half), with_sign_of(x, size), size);
  const Mask<N> undefined = is_nan(x) | is_nan(y) | (ordinary & (x < 0) & ~whole);
  return select(equal(y, 0) | equal(x, 1), Vec<T, N>(1), select(~undefined, result, kNan<T>));
}

template <class T, int N>
AG_DEVICE Vec<T, N> cbrt(const Vec<T, N>& x) {
  using namespace detail;
  const Vec<T, N> root = precise_exp2(precise_log2(abs(x)) * precise_constant<T, N, kPreciseThird>());
  return select(is_finite_and_not_zero(x), with_sign_of(x, root), x);
}

template <class T, int N>
AG_DEVICE Vec<T, N> hypot(const Vec<T, N>& x, const Vec<T, N>& y) {
  using namespace detail;
  // Far from 1, both are scaled so that their squares are in range.
  constexpr T kFar = kSame<T, f32> ? 0x1p42 : 0x1p340, kUp = kFar * kFar, kDown = 1 / kUp;
  const Vec<T, N> large = maximum(abs(x), abs(y)), small = minimum(abs(x), abs(y));
  const auto factor = [&](T if_huge, T if_tiny) AG_INLINE {
    return select(large > kFar, Vec<T, N>(if_huge), select(large < 1 / kFar, Vec<T, N>(if_tiny), 1));
  };
  const Precise<T, N> a = precise(large * factor(kDown, kUp)), b = precise(small * factor(kDown, kUp));
  const Precise<T, N> square = a * a + b * b;

  // sqrt(square) = head + (square - head^2) / (sqrt(square) + head), in which a rough root does little harm.
  const Vec<T, N> rough = sqrt(square.rounded()), head = head_of(rough);
  const Vec<T, N> root = head + (square.head - head * head + square.tail) / (rough + head);
  const Mask<N> infinite = equal(abs(x), kInfinity<T>) | equal(abs(y), kInfinity<T>);
  return select(~infinite, select(equal(large, 0), large, root * factor(kUp, kDown)), kInfinity<T>);
}

}  // namespace anygemm
