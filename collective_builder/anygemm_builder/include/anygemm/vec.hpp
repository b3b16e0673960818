// Vec<T, N>: a few values handled as one. It is a SIMD register if AG_SIMD is set, or else N scalars.
#pragma once

#include "types.hpp"

#ifndef AG_SIMD
#define AG_SIMD 0
#endif

namespace anygemm {

template <int N>
constexpr bool kSimd = AG_SIMD && N > 1;

template <class T, int N, bool = kSimd<N>>
struct Register {
  using Type = T[N];
};
#if AG_SIMD
template <class T, int N>
struct Register<T, N, true> {
  typedef T Type __attribute__((vector_size(N * sizeof(T))));
};
#endif

// Calls visit(lane) for each lane. A loop would do the same, but an epilogue has hundreds of these, and the
// time that NVRTC takes to unroll loops grows with the square of their number.
template <int... kLane, class Visit>
AG_DEVICE void each_lane(Indices<kLane...>, Visit visit) {
  (visit(kLane), ...);
}

template <class T, int N>
struct Vec {
  using Element = T;
  static constexpr int kLanes = N;

  typename Register<Bits<T>, N>::Type lanes;

  Vec() = default;
  AG_DEVICE Vec(Bits<T> value) {
    if constexpr (kSimd<N>) {
      lanes = value - decltype(lanes){};  // unlike adding zero, this keeps the sign of -0
    } else {
      each_lane(count_to<N>(), [&](int i) AG_INLINE { lanes[i] = value; });
    }
  }
  AG_DEVICE Bits<T> operator[](int lane) const { return lanes[lane]; }
  AG_DEVICE void set(int lane, Bits<T> value) { lanes[lane] = value; }
};

// Real and imaginary parts are kept apart, so that a product needs no shuffles.
template <class Real, int N>
struct Vec<Complex<Real>, N> {
  using Element = Complex<Real>;
  static constexpr int kLanes = N;

  Vec<Real, N> re, im;

  Vec() = default;
  AG_DEVICE Vec(Element value) : re(value.re), im(value.im) {}
  AG_DEVICE Vec(Vec<Real, N> real, Vec<Real, N> imaginary) : re(real), im(imaginary) {}
  AG_DEVICE Element operator[](int lane) const { return {re[lane], im[lane]}; }
  AG_DEVICE void set(int lane, Element value) { re.set(lane, value.re), im.set(lane, value.im); }
};

template <int N>
using Mask = Vec<mask, N>;

template <class T, int N>
AG_DEVICE Vec<T, N> zeros() {
  return Vec<T, N>(Bits<T>{});
}

template <int N>
AG_DEVICE Vec<i32, N> lane_numbers() {
  Vec<i32, N> numbers = zeros<i32, N>();
  AG_UNROLL
  for (int lane = 0; lane < N; ++lane) numbers.set(lane, lane);
  return numbers;
}

// Applies `function` to whole registers, or to one lane after another.
template <class Result, class Function, int N, class... T>
AG_DEVICE Vec<Result, N> lanewise(Function function, const Vec<T, N>&... x) {
  Vec<Result, N> result;
  if constexpr (kSimd<N>) {
    result.lanes = function(x.lanes...);
  } else {
    each_lane(count_to<N>(), [&](int i) AG_INLINE { result.lanes[i] = function(x.lanes[i]...); });
  }
  return result;
}

template <class To, class From, int N>
AG_DEVICE Vec<To, N> bit_cast(const Vec<From, N>& x) {
  using Target = If<kSimd<N>, decltype(Vec<To, N>::lanes), Bits<To>>;
  return lanewise<To>([](auto value) AG_INLINE { return __builtin_bit_cast(Target, value); }, x);
}

// A cast as in C: it truncates floats and wraps integers. `convert` rounds and saturates.
template <class To, class From, int N>
AG_DEVICE Vec<To, N> c_cast(const Vec<From, N>& x) {
#if AG_SIMD
  if constexpr (kSimd<N>) {
    Vec<To, N> result;
    result.lanes = __builtin_convertvector(x.lanes, decltype(result.lanes));
    return result;
  } else
#endif
    return lanewise<To>([](auto value) AG_INLINE { return static_cast<Bits<To>>(value); }, x);
}

#if AG_SIMD && !defined(__clang__)
// g++ converts bytes lane by lane, unless each step only doubles or halves the size.
template <class To, class From, int N>
  requires(kSimd<N> && ((kOneOf<From, i8, u8> && sizeof(To) > 2) || (kSame<From, i32> && kOneOf<To, i8, u8>)))
AG_DEVICE Vec<To, N> c_cast(const Vec<From, N>& x) {
  if constexpr (sizeof(To) == 1)
    return c_cast<To>(c_cast<i16>(x));
  else
    return c_cast<To>(c_cast<i32>(c_cast<i16>(x)));
}
#endif

template <int N, class T>
AG_DEVICE Vec<T, N> broadcast(const Vec<T, 1>& x) {
  return Vec<T, N>(x[0]);
}

// Signed integers are computed as unsigned ones, whose overflow is defined to wrap.
template <class T>
using Wrapping = If<kIsSigned<T>, Unsigned<T>, T>;

// The right-hand side of an operator: a Vec like the left one, or a number to fill it with.
template <class T, int N>
using Like = If<true, Vec<T, N>, void>;

#define AG_OPERATOR(op, As)                                                  \
  template <class T, int N>                                                  \
    requires(!kIsComplex<T>)                                                 \
  AG_DEVICE Vec<T, N> operator op(const Vec<T, N>& a, const Like<T, N>& b) { \
    const auto apply = [](auto x, auto y) AG_INLINE { return x op y; };      \
    if constexpr (kSame<As, T>)                                              \
      return lanewise<T>(apply, a, b);                                       \
    else                                                                     \
      return c_cast<T>(lanewise<As>(apply, c_cast<As>(a), c_cast<As>(b)));   \
  }
AG_OPERATOR(+, Wrapping<T>)
AG_OPERATOR(-, Wrapping<T>)
AG_OPERATOR(<<, Wrapping<T>)
AG_OPERATOR(>>, T)
AG_OPERATOR(/, T)
AG_OPERATOR(&, T)
AG_OPERATOR(|, T)
AG_OPERATOR(^, T)
#undef AG_OPERATOR

// A product of floats is rounded before it is added to anything; only `multiply_add` fuses the two. If that
// were left to the compiler, two kernels could give different bits for one epilogue.
template <class T, int N>
  requires(!kIsComplex<T>)
AG_DEVICE Vec<T, N> operator*(const Vec<T, N>& a, const Like<T, N>& b) {
  const auto product = [](auto x, auto y) AG_INLINE { return x * y; };
  if constexpr (!kIsFloat<T>) {
    using As = Wrapping<T>;
    return c_cast<T>(lanewise<As>(product, c_cast<As>(a), c_cast<As>(b)));
  } else {
#if defined(__CUDACC__)
    return lanewise<T>([](T x, T y) { return kSame<T, f32> ? T(__fmul_rn(x, y)) : T(__dmul_rn(x, y)); }, a,
                       b);
#elif defined(__SYCL_DEVICE_ONLY__) || defined(__AMDGCN__)  // which fuse only within one expression
    return lanewise<T>(product, a, b);
#else
    // Adding -0 changes nothing. The compiler cannot see what it adds, so this is the addition that it fuses.
    Unsigned<T> bits = __builtin_bit_cast(Unsigned<T>, T(-0.0));
    asm("" : "+r"(bits));
    return lanewise<T>(product, a, b) + __builtin_bit_cast(T, bits);
#endif
  }
}

#define AG_COMPARISON(op)                                                                                    \
  template <class T, int N>                                                                                  \
    requires(!kIsComplex<T>)                                                                                 \
  AG_DEVICE Mask<N> operator op(const Vec<T, N>& a, const Like<T, N>& b) {                                   \
    if constexpr (kSimd<N>) {                                                                                \
      using Wide = decltype(Vec<Signed<T>, N>::lanes);                                                       \
      return c_cast<mask>(lanewise<Signed<T>>([](auto x, auto y) AG_INLINE { return Wide(x op y); }, a, b)); \
    } else {                                                                                                 \
      return lanewise<mask>([](auto x, auto y) AG_INLINE { return x op y ? -1 : 0; }, a, b);                 \
    }                                                                                                        \
  }
AG_COMPARISON(<)
AG_COMPARISON(<=)
AG_COMPARISON(>)
AG_COMPARISON(>=)
#undef AG_COMPARISON

template <class T, int N>
AG_DEVICE Vec<T, N> operator~(const Vec<T, N>& x) {
  return lanewise<T>([](auto value) AG_INLINE { return ~value; }, x);
}

template <class T, int N>
AG_DEVICE Vec<T, N> operator-(const Vec<T, N>& x) {
  if constexpr (kIsComplex<T>) {
    return {-x.re, -x.im};
  } else if constexpr (kIsFloat<T>) {
    return lanewise<T>([](auto value) AG_INLINE { return -value; }, x);
  } else {
    return zeros<T, N>() - x;
  }
}

// A function, because C++20 wants operator== to return bool.
template <class T, int N>
AG_DEVICE Mask<N> equal(const Vec<T, N>& a, const Like<T, N>& b) {
  if constexpr (kIsComplex<T>) {
    return equal(a.re, b.re) & equal(a.im, b.im);
  } else {
    return (a <= b) & (a >= b);
  }
}

template <class Real, int N>
using ComplexVec = Vec<Complex<Real>, N>;

template <class Real, int N>
AG_DEVICE ComplexVec<Real, N> operator+(const ComplexVec<Real, N>& a, const ComplexVec<Real, N>& b) {
  return {a.re + b.re, a.im + b.im};
}
template <class Real, int N>
AG_DEVICE ComplexVec<Real, N> operator-(const ComplexVec<Real, N>& a, const ComplexVec<Real, N>& b) {
  return {a.re - b.re, a.im - b.im};
}
template <class Real, int N>
AG_DEVICE ComplexVec<Real, N> operator*(const ComplexVec<Real, N>& a, const ComplexVec<Real, N>& b) {
  return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
}

// a * b + c, with one rounding on any device that has the instruction.
template <class T, int N>
AG_DEVICE Vec<T, N> multiply_add(const Vec<T, N>& a, const Like<T, N>& b, const Like<T, N>& c) {
  if constexpr (kIsComplex<T>) {
    return {multiply_add(-a.im, b.im, multiply_add(a.re, b.re, c.re)),
            multiply_add(a.im, b.re, multiply_add(a.re, b.im, c.im))};
  } else if constexpr (kIsFloat<T>) {
#if defined(__CUDACC__)
    return lanewise<T>([](T x, T y, T z) { return ::fma(x, y, z); }, a, b, c);
#elif __has_builtin(__builtin_elementwise_fma) && \
    (__SYCL_DEVICE_ONLY__ || __AMDGCN__ || __FMA__ || __aarch64__)
    // Given the choice, LLVM leaves a product unfused if two sums share it, as rows past a tile's edge do.
    return lanewise<T>([](auto x, auto y, auto z) AG_INLINE { return __builtin_elementwise_fma(x, y, z); }, a,
                       b, c);
#else
    return lanewise<T>([](auto x, auto y, auto z) AG_INLINE { return x * y + z; }, a, b, c);
#endif
  } else {
    return a * b + c;
  }
}

template <class T, int N>
AG_DEVICE Vec<T, N> select(const Mask<N>& condition, const Vec<T, N>& then, const Like<T, N>& otherwise) {
  if constexpr (kIsComplex<T>) {
    return {select(condition, then.re, otherwise.re), select(condition, then.im, otherwise.im)};
  } else {
    return lanewise<T>([](auto chosen, auto x, auto y) AG_INLINE { return chosen != 0 ? x : y; },
                       c_cast<Signed<T>>(condition), then, otherwise);
  }
}

template <int N>
AG_DEVICE bool any(const Mask<N>& condition) {
  i32 found = 0;
  AG_UNROLL
  for (int i = 0; i < N; ++i) found |= condition[i];
  return found != 0;
}

// Swaps the blocks of kStep lanes that lie off the diagonal between two rows.
template <int kStep, class T, int N, int... kLane>
AG_DEVICE void exchange(Vec<T, N>& upper, Vec<T, N>& lower, Indices<kLane...>) {
  if constexpr (kIsComplex<T>) {
    exchange<kStep>(upper.re, lower.re, Indices<kLane...>{});
    exchange<kStep>(upper.im, lower.im, Indices<kLane...>{});
  } else {
    const Vec<T, N> a = upper, b = lower;
#if AG_SIMD
    upper.lanes = __builtin_shufflevector(a.lanes, b.lanes, (kLane & kStep ? N + kLane - kStep : kLane)...);
    lower.lanes = __builtin_shufflevector(a.lanes, b.lanes, (kLane & kStep ? N + kLane : kLane + kStep)...);
#else
    ((kLane & kStep ? upper.set(kLane, b[kLane ^ kStep]) : lower.set(kLane, a[kLane ^ kStep])), ...);
#endif
  }
}

template <class T, int N, int kStep = N / 2>
AG_DEVICE void transpose(Vec<T, N> (&rows)[N]) {
  if constexpr (kStep > 0) {
    AG_UNROLL
    for (int row = 0; row < N; ++row) {
      if (!(row & kStep)) exchange<kStep>(rows[row], rows[row + kStep], count_to<N>());
    }
    transpose<T, N, kStep / 2>(rows);
  }
}

// Memory is touched kAccess elements at a time, from addresses aligned to as many. SIMD needs no alignment.
template <class T, int kAccess>
struct alignas(kAccess * sizeof(T)) Packet {
  Bits<T> elements[kAccess];
};

// In memory a complex number's parts are neighbours, and in registers they are apart.
template <class Real, int N, int... kLane>
AG_DEVICE void load_parts(ComplexVec<Real, N>& result, const Complex<Real>* address, Indices<kLane...>) {
#if AG_SIMD
  decltype(result.re.lanes) low, high;
  __builtin_memcpy(&low, address, sizeof low);
  __builtin_memcpy(&high, address + N / 2, sizeof high);
  result.re.lanes = __builtin_shufflevector(low, high, 2 * kLane...);
  result.im.lanes = __builtin_shufflevector(low, high, 2 * kLane + 1 ...);
#endif
}

template <class Real, int N, int... kLane>
AG_DEVICE void store_parts(Complex<Real>* address, const ComplexVec<Real, N>& x, Indices<kLane...>) {
#if AG_SIMD
  const auto low = __builtin_shufflevector(x.re.lanes, x.im.lanes, kLane / 2 + kLane % 2 * N...);
  const auto high = __builtin_shufflevector(x.re.lanes, x.im.lanes, (N + kLane) / 2 + kLane % 2 * N...);
  __builtin_memcpy(address, &low, sizeof low);
  __builtin_memcpy(address + N / 2, &high, sizeof high);
#endif
}

template <int N, int kAccess = 1, class T>
AG_DEVICE Vec<T, N> load(const T* address) {
  Vec<T, N> result;
  if constexpr (kSimd<N> && kIsComplex<T>) {
    load_parts(result, address, count_to<N>());
  } else if constexpr (kSimd<N>) {
    __builtin_memcpy(&result.lanes, address, sizeof result.lanes);
  } else {
    constexpr int kWidth = least(N, kAccess);
    AG_UNROLL
    for (int first = 0; first < N; first += kWidth) {
      const auto packet = *reinterpret_cast<const Packet<T, kWidth>*>(address + first);
      AG_UNROLL
      for (int i = 0; i < kWidth; ++i) result.set(first + i, packet.elements[i]);
    }
  }
  return result;
}

template <int kAccess = 1, class T, int N>
AG_DEVICE void store(T* address, const Vec<T, N>& values) {
  if constexpr (kSimd<N> && kIsComplex<T>) {
    store_parts(address, values, count_to<N>());
  } else if constexpr (kSimd<N>) {
    __builtin_memcpy(address, &values.lanes, sizeof values.lanes);
  } else {
    constexpr int kWidth = least(N, kAccess);
    AG_UNROLL
    for (int first = 0; first < N; first += kWidth) {
      Packet<T, kWidth> packet;
      AG_UNROLL
      for (int i = 0; i < kWidth; ++i) packet.elements[i] = values[first + i];
      *reinterpret_cast<Packet<T, kWidth>*>(address + first) = packet;
    }
  }
}

// Lanes [first, first + kCount) of a vector, and their replacement.
template <int kCount, class T, int N>
AG_DEVICE Vec<T, kCount> slice(const Vec<T, N>& x, int first) {
  if constexpr (kCount == N) {
    return x;
  } else {
    Vec<T, kCount> part;
    AG_UNROLL
    for (int i = 0; i < kCount; ++i) part.set(i, x[first + i]);
    return part;
  }
}

template <class T, int N, int kCount>
AG_DEVICE void splice(Vec<T, N>& x, int first, const Vec<T, kCount>& part) {
  if constexpr (kCount == N) {
    x = part;
  } else {
    AG_UNROLL
    for (int i = 0; i < kCount; ++i) x.set(first + i, part[i]);
  }
}

template <class T, int N>
AG_DEVICE Vec<T, 1> sum_lanes(const Vec<T, N>& x) {
  if constexpr (N == 1) {
    return x;
  } else {
    return sum_lanes(slice<N / 2>(x, 0) + slice<N / 2>(x, N / 2));
  }
}

}  // namespace anygemm
