// The functions that an epilogue may call. All are built from vector arithmetic, so they vectorise on a CPU
// and ask the platform only for `native_sqrt`. One with fast approximations may add `native_exp2` and
// `native_reciprocal`, which the activations use. NaN in gives NaN out. The rarer functions are in `math/`,
// and only a kernel that calls them includes them.
#pragma once

#include "convert.hpp"

namespace anygemm {

namespace detail {

template <class T>
constexpr T kInfinity = __builtin_bit_cast(T, Unsigned<T>(2 * kExponentBias<T> + 1) << kMantissaBits<T>);
template <class T>
constexpr T kNan = __builtin_bit_cast(T, kSignBit<T> - 1);
template <class T>
constexpr T kLog2E = 1.4426950408889634;
template <class T>
constexpr T kRootHalf = 0.7071067811865476;
// ln 2 in two parts; the first is short enough that its product with an exponent is exact.
template <class T>
constexpr T kLn2High = kSame<T, f32> ? 0.693359375 : 0.6931471803691238;
template <class T>
constexpr T kLn2Low = kSame<T, f32> ? -2.12194440054690583e-4 : 1.9082149292705877e-10;

// The polynomial with the first kTerms of a series' coefficients.
template <class Series, int kTerms, int kFrom = 0, class T, int N>
AG_DEVICE Vec<T, N> polynomial(const Vec<T, N>& x) {
  constexpr T kCoefficient = Series::coefficient(kFrom);
  if constexpr (kFrom + 1 == kTerms) {
    return kCoefficient;
  } else {
    return multiply_add(polynomial<Series, kTerms, kFrom + 1>(x), x, kCoefficient);
  }
}

struct ExpSeries {
  static constexpr double coefficient(int n) { return n == 0 ? 1 : coefficient(n - 1) / n; }
};
struct AtanhSeries {  // 2 atanh(x) / x, in x^2
  static constexpr double coefficient(int n) { return 2.0 / (2 * n + 1); }
};
struct ErfSeries {  // erf(x) / x, in x^2
  static constexpr double coefficient(int n) {
    return (n % 2 ? -1 : 1) * 1.1283791670955126 * ExpSeries::coefficient(n) / (2 * n + 1);
  }
};
struct TanhSeries {  // tanh(x) / x, in x^2; from tanh' = 1 - tanh^2
  static constexpr double coefficient(int n) {
    double terms[16] = {1};
    for (int i = 1; i <= n; ++i) {
      for (int j = 0; j < i; ++j) terms[i] -= terms[j] * terms[i - 1 - j] / (2 * i + 1);
    }
    return terms[n];
  }
};

// Chebyshev interpolants of erfc(z) exp(z^2) / t in 2t - 1, where t = 3 / (3 + z), up to where erfc
// underflows.
template <class T>
struct ErfcFit {
  static constexpr int kTerms = kSame<T, f32> ? 9 : 21;
  static constexpr double coefficient(int n) {
    constexpr double kSingle[] = {0.35800232,    0.294465291,     0.196741389,    0.103477935,  0.0398648536,
                                  0.00900472594, -0.000532456345, -0.00108722734, 6.31298294e-5};
    constexpr double kDouble[] = {0.35800230236277999,     0.29446481772329627,    0.19674278570134273,
                                  0.10348908730004174,     0.039842587096948643,   0.0089424115450505735,
                                  -0.00040413889824776667, -0.0010113540373609394, -0.00018276967771108735,
                                  9.225946890397035e-5,    3.5852589478937606e-5,  -1.0133130958708861e-5,
                                  -5.819243660299961e-6,   1.5829111537235555e-6,  9.1265363067186202e-7,
                                  -3.3005463841632486e-7,  -1.2426013367767573e-7, 7.1358217614057441e-8,
                                  7.2440924488148715e-9,   -1.0373387712689504e-8, 1.721161241654323e-9};
    return kSame<T, f32> ? kSingle[n] : kDouble[n];
  }
};

template <class T, int N>
AG_DEVICE Vec<T, N> power_of_two(const Vec<Signed<T>, N>& exponent) {
  return bit_cast<T>((exponent + kExponentBias<T>) << kMantissaBits<T>);
}

// x * 2^exponent, in two steps, so that the result may overflow or be subnormal.
template <class T, int N>
AG_DEVICE Vec<T, N> scaled_by_two(const Vec<T, N>& x, const Vec<Signed<T>, N>& exponent) {
  const Vec<Signed<T>, N> half = c_cast<Signed<T>>(c_cast<i32>(exponent) >> 1);
  return x * power_of_two<T>(half) * power_of_two<T>(exponent - half);
}

template <class T, int N>
struct Decomposed {
  Vec<T, N> mantissa, exponent;
};

// A positive x as mantissa * 2^exponent, with the mantissa from `lowest` up to twice that.
template <class T, int N>
AG_DEVICE Decomposed<T, N> decompose(const Vec<T, N>& x, T lowest) {
  using Int = Signed<T>;
  constexpr int kBits = kMantissaBits<T>;
  constexpr T kLift = u64(1) << kBits;
  const Mask<N> subnormal = bit_cast<Int>(x) < (Int(1) << kBits);
  const Vec<Int, N> bits = bit_cast<Int>(select(subnormal, x * kLift, x));
  const Vec<Int, N> exponent = (bits - __builtin_bit_cast(Int, lowest)) >> kBits;
  return {bit_cast<T>(bits - (exponent << kBits)),
          c_cast<T>(c_cast<i32>(exponent)) - select(subnormal, Vec<T, N>(kBits), 0)};
}

// For x between sqrt(1/2) and sqrt(2).
template <class T, int N>
AG_DEVICE Vec<T, N> log_near_one(const Vec<T, N>& x) {
  const Vec<T, N> ratio = (x - 1) / (x + 1);
  return ratio * polynomial<AtanhSeries, kSame<T, f32> ? 5 : 11>(ratio * ratio);
}

// `logarithm` where x is positive and finite, and elsewhere what a logarithm to any base gives.
template <class T, int N>
AG_DEVICE Vec<T, N> logarithm_or_limit(const Vec<T, N>& x, const Vec<T, N>& logarithm) {
  return select(x > 0, select(x < kInfinity<T>, logarithm, x),
                select(equal(x, 0), Vec<T, N>(-kInfinity<T>), kNan<T>));
}

// exp(x) = mantissa * 2^exponent. For |x| under a few thousand.
template <class T, int N>
AG_DEVICE Vec<T, N> exp_mantissa(const Vec<T, N>& x, Vec<Signed<T>, N>& exponent) {
  // Adding kShift leaves the rounded number in the low bits.
  constexpr T kShift = u64(3) << (kMantissaBits<T> - 1);
  const Vec<T, N> shifted = multiply_add(x, kLog2E<T>, kShift), whole = shifted - kShift;
  exponent = bit_cast<Signed<T>>(shifted) - __builtin_bit_cast(Signed<T>, kShift);
  const Vec<T, N> rest = multiply_add(whole, -kLn2Low<T>, multiply_add(whole, -kLn2High<T>, x));
  return polynomial<ExpSeries, kSame<T, f32> ? 8 : 14>(rest);
}

template <class T, int N>
AG_DEVICE Vec<T, N> clamp(const Vec<T, N>& x, T limit) {
  const Vec<T, N> high(limit), low(-limit), capped = select(high < x, high, x);
  return select(low > capped, low, capped);
}

// 1 / (1 + exp(x * slope)), which is 0 where it would be subnormal. `slope(unit)` gives the slope times a
// constant, so that a change of base costs nothing.
template <class T, int N, class Slope>
AG_DEVICE Vec<T, N> logistic_tail(const Vec<T, N>& x, Slope slope) {
  if constexpr (requires { native_reciprocal(native_exp2(x)); }) {
    return native_reciprocal(native_exp2(x * slope(kLog2E<T>)) + 1);
  } else {
    constexpr T kLimit = (kExponentBias<T> - 1) / kLog2E<T>;
    Vec<Signed<T>, N> exponent;
    const Vec<T, N> scaled = x * slope(T(1)), mantissa = exp_mantissa(clamp(scaled, kLimit), exponent);
    return select(~(scaled > kLimit), Vec<T, N>(1) / multiply_add(mantissa, power_of_two<T>(exponent), 1), 0);
  }
}

// x * weight, where the weight vanishes as x falls: 0 at minus infinity, not NaN.
template <class T, int N>
AG_DEVICE Vec<T, N> gated(const Vec<T, N>& x, const Vec<T, N>& weight) {
  return select(x > T(-1e30f), x, T(-1e30f)) * weight;
}

}  // namespace detail

template <class T, int N>
AG_DEVICE Vec<T, N> minimum(const Vec<T, N>& a, const Vec<T, N>& b) {
  return select((a >= b) | is_nan(b), b, a);
}

template <class T, int N>
AG_DEVICE Vec<T, N> maximum(const Vec<T, N>& a, const Vec<T, N>& b) {
  return select((a <= b) | is_nan(b), b, a);
}

template <class T, int N>
AG_DEVICE Vec<T, N> floor(const Vec<T, N>& x) {
  const Vec<T, N> nearest = rint(x);
  return select(nearest > x, nearest - 1, nearest);
}

template <class T, int N>
AG_DEVICE Vec<T, N> trunc(const Vec<T, N>& x) {
  return with_sign_of(x, floor(abs(x)));
}

template <class T, int N>
AG_DEVICE Vec<T, N> copysign(const Vec<T, N>& x, const Vec<T, N>& sign) {
  return with_sign_of(sign, abs(x));
}

template <class T, int N>
AG_DEVICE Vec<T, N> sqrt(const Vec<T, N>& x) {
  Vec<T, N> root = x;
  AG_UNROLL
  for (int i = 0; i < N; ++i) root.set(i, native_sqrt(x[i]));
  return root;
}

template <class T, int N>
AG_DEVICE Vec<T, N> exp(const Vec<T, N>& x) {
  using namespace detail;
  constexpr T kLimit = (kExponentBias<T> + kMantissaBits<T> + 2) / kLog2E<T>;
  const Vec<T, N> bounded = clamp(x, kLimit);
  if constexpr (requires { native_exp2(x); }) {
    // The square of a root may be subnormal. `rest` is what the root's exponent has lost in rounding.
    const Vec<T, N> half = bounded * (kLog2E<T> / 2), root = native_exp2(half);
    const Vec<T, N> rest = multiply_add(half, -2 * kLn2Low<T>, multiply_add(half, -2 * kLn2High<T>, bounded));
    return multiply_add(root, rest, root) * root;
  } else {
    Vec<Signed<T>, N> exponent;
    const Vec<T, N> mantissa = exp_mantissa(bounded, exponent);
    return scaled_by_two(mantissa, exponent);
  }
}

template <class T, int N>
AG_DEVICE Vec<T, N> log(const Vec<T, N>& x) {
  using namespace detail;
  const auto [mantissa, exponent] = decompose(x, kRootHalf<T>);
  const Vec<T, N> small = multiply_add(exponent, kLn2Low<T>, log_near_one(mantissa));
  return logarithm_or_limit(x, multiply_add(exponent, kLn2High<T>, small));
}

// erfc(z) exp(z^2), for z >= 0.
template <class T, int N>
AG_DEVICE Vec<T, N> scaled_erfc(const Vec<T, N>& z) {
  using Fit = detail::ErfcFit<T>;
  const Vec<T, N> t = [&]() AG_INLINE {
    if constexpr (requires { native_reciprocal(z); }) {  // a GPU's exact division branches for each lane
      return native_reciprocal(multiply_add(z, T(1) / 3, 1));
    } else {
      return Vec<T, N>(3) / (z + 3);
    }
  }();
  return detail::polynomial<Fit, Fit::kTerms>(multiply_add(t, 2, -1)) * t;
}

// exp(-x^2 / 2), which may be 0 where it would be subnormal.
template <class T, int N>
AG_DEVICE Vec<T, N> bell(const Vec<T, N>& x) {
  if constexpr (requires { native_exp2(x); }) {
    return native_exp2(x * x * (-detail::kLog2E<T> / 2));
  } else {
    return exp(x * x * T(-0.5f));
  }
}

// The normal distribution's integral up to x, given `bell(x)`. It is accurate far into the negative tail.
template <class T, int N>
AG_DEVICE Vec<T, N> normal_integral(const Vec<T, N>& x, const Vec<T, N>& bell) {
  const Vec<T, N> tail = scaled_erfc(abs(x) * detail::kRootHalf<T>) * bell * T(0.5f);
  return select(x < 0, tail, -tail + 1);
}

template <class T, int N>
AG_DEVICE Vec<T, N> erf(const Vec<T, N>& x) {
  const Vec<T, N> near_zero = x * detail::polynomial<detail::ErfSeries, kSame<T, f32> ? 7 : 13>(x * x);
  return select(abs(x) < T(0.5f), near_zero, with_sign_of(x, -(scaled_erfc(abs(x)) * exp(-x * x)) + 1));
}

template <class T, int N>
AG_DEVICE Vec<T, N> sigmoid(const Vec<T, N>& x) {
  return detail::logistic_tail(x, [](T unit) AG_INLINE { return -unit; });
}

template <class T, int N>
AG_DEVICE Vec<T, N> tanh(const Vec<T, N>& x) {
  // Near zero the exponential form cancels.
  const Vec<T, N> near_zero = x * detail::polynomial<detail::TanhSeries, kSame<T, f32> ? 5 : 12>(x * x);
  return select(abs(x) < T(0.3125f), near_zero,
                multiply_add(detail::logistic_tail(x, [](T unit) AG_INLINE { return 2 * unit; }), -2, 1));
}

template <class T, int N>
AG_DEVICE Vec<T, N> silu(const Vec<T, N>& x) {
  return detail::gated(x, sigmoid(x));
}

template <class T, int N>
AG_DEVICE Vec<T, N> gelu(const Vec<T, N>& x) {
  return detail::gated(x, normal_integral(x, bell(x)));
}

// The derivative of `gelu`.
template <class T, int N>
AG_DEVICE Vec<T, N> gelu_slope(const Vec<T, N>& x) {
  const Vec<T, N> height = bell(x);
  return multiply_add(x * T(0.3989422804014327), height, normal_integral(x, height));
}

// (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative x.
template <class T, int N>
AG_DEVICE Vec<T, N> gelu_tanh(const Vec<T, N>& x) {
  constexpr T kLinear = 0.7978845608028654, kCubic = 0.7978845608028654 * 0.044715;
  const auto slope = [&](T unit)
                         AG_INLINE { return multiply_add(x * x, -2 * kCubic * unit, -2 * kLinear * unit); };
  return detail::gated(x, detail::logistic_tail(x, slope));
}

template <class Real, int N>
AG_DEVICE ComplexVec<Real, N> conjugate(const ComplexVec<Real, N>& z) {
  return {z.re, -z.im};
}

}  // namespace anygemm
