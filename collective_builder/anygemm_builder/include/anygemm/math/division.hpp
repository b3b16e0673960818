// Floor division, remainders and the quotient of complex numbers, with NumPy's results for every input.
#pragma once

#include "precise.hpp"

namespace anygemm {

namespace detail {

// The power of two at or below |x|; 0 if x is subnormal.
template <class T, int N>
AG_DEVICE Vec<T, N> leading_power(const Vec<T, N>& x) {
  return bit_cast<T>(bit_cast<Unsigned<T>>(x) & __builtin_bit_cast(Unsigned<T>, kInfinity<T>));
}

// Long division of a finite `rest` >= 0 by a positive `divisor`. A digit is so short that its products with
// the two halves of the divisor are exact, and so is the remainder. Small quotients take one step.
template <class T, int N>
AG_DEVICE Vec<T, N> long_division(Vec<T, N> rest, const Vec<T, N>& divisor) {
  constexpr int kDigitBits = kHeadBits<T> - 2;
  constexpr int kMostSteps = (2 * kExponentBias<T> + kMantissaBits<T>) / (kDigitBits - 1) + 2;
  const Vec<T, N> lowered = decompose(divisor, T(1)).mantissa * (T(1) / (1 << kDigitBits));
  AG_NO_UNROLL
  for (int step = 0; step < kMostSteps && any(rest >= divisor); ++step) {
    const Vec<T, N> aligned = lowered * leading_power(rest);
    const Vec<T, N> unit = select(aligned > divisor, aligned, divisor), head = head_of(unit);
    // The digit may be one too many, so its whole product with the head could overflow.
    const Vec<T, N> digit = rint(rest / unit),
                    left = rest - (digit - 1) * head - head - digit * (unit - head);
    rest = select(rest >= divisor, select(left < 0, left + unit, left), rest);
  }
  return rest;
}

// Dividing by 0, or the lowest integer by -1, traps on a CPU.
template <class T, int N>
AG_DEVICE Mask<N> may_trap(const Vec<T, N>& divisor) {
  return kIsSigned<T> ? (divisor >= T(-1)) & (divisor <= 0) : equal(divisor, 0);
}

// Whether a remainder with the dividend's sign must be moved by one divisor, to get the divisor's sign.
template <class T, int N>
AG_DEVICE Mask<N> opposes(const Vec<T, N>& rest, const Vec<T, N>& divisor) {
  return ~equal(rest, 0) & ((rest < 0) ^ (divisor < 0));
}

}  // namespace detail

// The remainder with the dividend's sign. It is exact. For integers it is 0 if the divisor is.
template <class T, int N>
AG_DEVICE Vec<T, N> fmod(const Vec<T, N>& a, const Vec<T, N>& b) {
  using namespace detail;
  if constexpr (kIsFloat<T>) {
    const Mask<N> defined = (abs(a) < kInfinity<T>)&(abs(b) > 0);
    const Vec<T, N> rest = long_division(select(defined, abs(a), 0), select(defined, abs(b), 1));
    return select(defined, with_sign_of(a, abs(rest)), kNan<T>);
  } else {
    const Vec<T, N> divisor = select(~may_trap(b), b, 1);
    return a - a / divisor * divisor;
  }
}

// The remainder with the divisor's sign.
template <class T, int N>
AG_DEVICE Vec<T, N> remainder(const Vec<T, N>& a, const Vec<T, N>& b) {
  const Vec<T, N> rest = fmod(a, b), moved = select(detail::opposes(rest, b), rest + b, rest);
  if constexpr (kIsFloat<T>) {
    return copysign(moved, b);  // for a zero
  } else {
    return moved;
  }
}

// Rounded towards minus infinity. For integers it is 0 if the divisor is.
template <class T, int N>
AG_DEVICE Vec<T, N> floor_divide(const Vec<T, N>& a, const Vec<T, N>& b) {
  using namespace detail;
  const Vec<T, N> rest = fmod(a, b);
  if constexpr (kIsFloat<T>) {
    // This would be a whole number but for its rounding.
    const Vec<T, N> truncated = (a - rest) / b, quotient = select(opposes(rest, b), truncated - 1, truncated);
    const Vec<T, N> below = floor(quotient), whole = select(quotient - below > T(0.5f), below + 1, below);
    return select(equal(b, 0), a / b, copysign(whole, a / b));
  } else {
    const Vec<T, N> truncated = a / select(~may_trap(b), b, 1);
    return select(may_trap(b), a * b, select(opposes(rest, b), truncated - 1, truncated));
  }
}

// Both numbers are multiplied by the conjugate of b, which is first scaled to about 1 so that nothing
// overflows. A power of two scales it exactly; a real or imaginary b is scaled to 1 itself.
template <class Real, int N>
AG_DEVICE ComplexVec<Real, N> operator/(const ComplexVec<Real, N>& a, const ComplexVec<Real, N>& b) {
  using Part = Vec<Real, N>;
  constexpr Real kInfinity = detail::kInfinity<Real>;
  const Part large = maximum(abs(b.re), abs(b.im)), small = minimum(abs(b.re), abs(b.im));
  const Part above = detail::leading_power(large) * 2;
  const Part unit = select((small > 0) & (above > 0) & (above < kInfinity), above, large);
  const auto scaled = [&](const Part& x) AG_INLINE {
    return select(equal(abs(x), kInfinity) & (small < kInfinity), copysign(Part(1), x), x / unit);
  };
  const ComplexVec<Real, N> turn{scaled(b.re), -scaled(b.im)}, turned = select(equal(large, 0), a, a * turn);
  const Part size = select(equal(large, 0), large, b.re * turn.re - b.im * turn.im);
  return {turned.re / size, turned.im / size};
}

}  // namespace anygemm
