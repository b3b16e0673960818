// Conversions between element types: to nearest even, rounded once, and saturating for integers.
//
// A platform with instructions for narrow floats overloads `native_widen` and `native_narrow`.
#pragma once

#include "vec.hpp"

namespace anygemm {

template <class To, class From, int N>
AG_DEVICE Vec<To, N> convert(const Vec<From, N>& x);

template <class T>
constexpr int kMantissaBits = kSame<T, f64>    ? 52
                              : kSame<T, f32>  ? 23
                              : kSame<T, f16>  ? 10
                              : kSame<T, bf16> ? 7
                              : kSame<T, e4m3> ? 3
                                               : 2;
template <class T>
constexpr int kExponentBias = (1 << (8 * sizeof(T) - kMantissaBits<T> - 2)) - 1;
template <class T>
constexpr Unsigned<T> kSignBit = Unsigned<T>(1) << (8 * sizeof(T) - 1);

template <class T>
constexpr T kHighest = kIsSigned<T> ? T(kSignBit<T> - 1) : T(-1);
template <class T>
constexpr T kLowest = kIsSigned<T> ? T(kSignBit<T>) : T(0);

template <class T, int N>
AG_DEVICE Vec<T, N> abs(const Vec<T, N>& x) {
  if constexpr (kIsFloat<T>) {
    return bit_cast<T>(bit_cast<Unsigned<T>>(x) & (kSignBit<T> - 1));
  } else {
    return select(x < 0, -x, x);
  }
}

// `magnitude` must not be negative.
template <class T, int N>
AG_DEVICE Vec<T, N> with_sign_of(const Vec<T, N>& x, const Vec<T, N>& magnitude) {
  return bit_cast<T>(bit_cast<Unsigned<T>>(magnitude) | (bit_cast<Unsigned<T>>(x) & kSignBit<T>));
}

template <class T, int N>
AG_DEVICE Mask<N> is_nan(const Vec<T, N>& x) {
  return ~equal(x, x);
}

// Adding 2^mantissa pushes the fraction out of the number, and the adder rounds it.
template <class T, int N>
AG_DEVICE Vec<T, N> rint(const Vec<T, N>& x) {
  constexpr T kWhole = u64(1) << kMantissaBits<T>;
  return select(abs(x) < kWhole, with_sign_of(x, abs(x) + kWhole - kWhole), x);
}

namespace detail {

// The bits of a narrow float's infinity. e4m3 has none: its top code is NaN, and overflow gives that.
template <class T>
constexpr u32 kTopCode = kSame<T, e4m3> ? 0x7f : (kSignBit<T> - 1) >> kMantissaBits<T> << kMantissaBits<T>;
// An f32 whose last place is worth the narrow type's smallest subnormal.
template <class T>
constexpr u32 kSubnormalUnit = (127 + 24 - kExponentBias<T> - kMantissaBits<T>) << 23;

template <class T, int N>
AG_DEVICE Vec<f32, N> widen(const Vec<T, N>& x) {
  if constexpr (requires { native_widen(x); }) {
    return native_widen(x);
  } else if constexpr (kSame<T, bf16>) {
    return bit_cast<f32>(c_cast<u32>(x) << 16);
  } else {
    const Vec<u32, N> bits = c_cast<u32>(x), code = bits & (kSignBit<T> - 1);
    const Vec<u32, N> normal = (code << (23 - kMantissaBits<T>)) + ((127 - kExponentBias<T>) << 23);
    const auto subnormal =
        bit_cast<f32>(code | kSubnormalUnit<T>) - __builtin_bit_cast(f32, kSubnormalUnit<T>);
    Vec<u32, N> result = select(code < (1 << kMantissaBits<T>), bit_cast<u32>(subnormal), normal);
    result = select(code >= kTopCode<T>, normal | 0x7f800000, result);
    return bit_cast<f32>(result | ((bits ^ code) << (32 - 8 * sizeof(T))));
  }
}

template <class To, int N>
AG_DEVICE Vec<To, N> narrow(const Vec<f32, N>& x) {
  if constexpr (requires { native_narrow(x, To{}); }) {
    return native_narrow(x, To{});
  } else {
    constexpr int kDropped = 23 - kMantissaBits<To>;
    constexpr u32 kRebias = (127 - kExponentBias<To>) << 23;
    const Vec<u32, N> bits = bit_cast<u32>(abs(x));
    Vec<u32, N> code = (bits - kRebias + ((1 << (kDropped - 1)) - 1) + ((bits >> kDropped) & 1)) >> kDropped;
    if constexpr (kRebias != 0) {
      const auto subnormal =
          bit_cast<u32>(abs(x) + __builtin_bit_cast(f32, kSubnormalUnit<To>)) - kSubnormalUnit<To>;
      code = select(bits < kRebias + (1 << 23), subnormal, select(code < kTopCode<To>, code, kTopCode<To>));
    }
    code = select(~is_nan(x), code, kSignBit<To> - 1);
    return c_cast<To>(code | ((bit_cast<u32>(x) ^ bits) >> (32 - 8 * sizeof(To))));
  }
}

// Truncates and sets the last bit if anything was lost, so that a second rounding acts as the only one.
template <class From, int N>
AG_DEVICE Vec<f32, N> round_to_odd(const Vec<From, N>& x) {
  const Vec<f32, N> nearest = c_cast<f32>(x);
  const Vec<From, N> back = convert<From>(nearest);
  const Mask<N> outwards = select(x < 0, back<x, back> x);
  const Vec<i32, N> truncated = bit_cast<i32>(nearest) + c_cast<i32>(outwards);
  return bit_cast<f32>(select(equal(back, x), truncated, truncated | 1));
}

template <class To, class From, int N>
AG_DEVICE Vec<To, N> float_to_integer(const Vec<From, N>& x) {
  constexpr From kLow = kLowest<To>, kPastHigh = From(kHighest<To> / 2 + 1) * 2;
  const Vec<From, N> whole = rint(x);
  Vec<To, N> result = c_cast<To>(select((whole >= kLow) & (whole < kPastHigh), whole, 0));
  result = select(~(whole < kLow), result, kLowest<To>);
  return select(~(whole >= kPastHigh), result, kHighest<To>);
}

// A float holds both limits of a short integer exactly, so it is clamped first. Adding a large number then
// rounds it, and leaves it in the lowest bits. NaN gives 0.
template <class To, class From, int N>
  requires(sizeof(To) < 4)
AG_DEVICE Vec<To, N> float_to_integer(const Vec<From, N>& x) {
  const auto clamp = [](auto value) AG_INLINE {
    constexpr From kLow = kLowest<To>, kHigh = kHighest<To>;
    if constexpr (kIsSigned<To>) value = value == value ? value : From(0);
    value = value > kLow ? value : kLow;
    return value < kHigh ? value : kHigh;
  };
  constexpr From kLarge = u64(3) << (kMantissaBits<From> - 1);
  return c_cast<To>(c_cast<i32>(bit_cast<Signed<From>>(lanewise<From>(clamp, x) + kLarge)));
}

template <class To, class From, int N>
AG_DEVICE Vec<To, N> saturate(Vec<From, N> x) {
  if constexpr (i64(kLowest<From>) < i64(kLowest<To>)) x = select(x > kLowest<To>, x, kLowest<To>);
  if constexpr (u64(kHighest<From>) > u64(kHighest<To>)) x = select(x < kHighest<To>, x, kHighest<To>);
  return c_cast<To>(x);
}

}  // namespace detail

template <class To, class From, int N>
AG_DEVICE Vec<To, N> convert(const Vec<From, N>& x) {
  if constexpr (kSame<To, From>) {
    return x;
  } else if constexpr (kIsNarrowFloat<From>) {
    return convert<To>(detail::widen(x));
  } else if constexpr (kSame<To, mask>) {
    return ~equal(x, zeros<From, N>());
  } else if constexpr (kSame<To, b8>) {
    return c_cast<b8>(convert<mask>(x) & 1);
  } else if constexpr (kOneOf<From, b8, mask>) {
    const Vec<i32, N> bit = c_cast<i32>(convert<mask>(x) & 1);
    return convert<To>(bit);
  } else if constexpr (kIsComplex<To>) {
    using Real = decltype(To::re);
    if constexpr (kIsComplex<From>) {
      return {c_cast<Real>(x.re), c_cast<Real>(x.im)};
    } else {
      return {c_cast<Real>(x), zeros<Real, N>()};
    }
  } else if constexpr (kIsNarrowFloat<To>) {
    if constexpr (kSame<From, f32> || sizeof(From) < 4) {
      return detail::narrow<To>(c_cast<f32>(x));
    } else {
      return detail::narrow<To>(detail::round_to_odd(x));
    }
  } else if constexpr (kIsFloat<To>) {
    return c_cast<To>(x);
  } else if constexpr (kIsFloat<From>) {
    return detail::float_to_integer<To>(x);
  } else {
    return detail::saturate<To>(x);
  }
}

// An operand's elements as the type that they are multiplied in. Integers wrap, as their sums do.
template <class Acc, class From, int N>
AG_DEVICE Vec<Acc, N> promote(const Vec<From, N>& x) {
  if constexpr (kIsFloat<Acc> || kIsNarrowFloat<Acc> || kIsComplex<Acc> || kSame<From, b8>) {
    return convert<Acc>(x);
  } else {
    return c_cast<Acc>(x);
  }
}

}  // namespace anygemm
