// Element types and a few compile-time helpers. Device code uses no standard header: NVRTC has none.
#pragma once

#define AG_DEVICE inline __attribute__((always_inline))
#define AG_INLINE __attribute__((always_inline))  // for lambdas
#define AG_OUT_OF_LINE __attribute__((noinline))
#if defined(__clang__) || defined(__CUDACC__)
#define AG_UNROLL _Pragma("unroll")
#define AG_UNROLL_BY_8 _Pragma("unroll 8")
#define AG_NO_UNROLL _Pragma("unroll 1")
#define AG_ASSUME(condition) __builtin_assume(condition)
#else
#define AG_UNROLL _Pragma("GCC unroll 256")
#define AG_UNROLL_BY_8 _Pragma("GCC unroll 8")
#define AG_NO_UNROLL _Pragma("GCC unroll 1")
#define AG_ASSUME(condition) ((condition) ? void() : __builtin_unreachable())
#endif

namespace anygemm {

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using f32 = float;
using f64 = double;

// These are only ever moved and converted, so each is a name for its bits.
enum class f16 : u16 {};
enum class bf16 : u16 {};
enum class e4m3 : u8 {};
enum class e5m2 : u8 {};
enum class b8 : u8 {};     // a bool in memory
enum class mask : i32 {};  // a bool in a register: all ones or all zeros

template <class Real>
struct alignas(2 * sizeof(Real)) Complex {
  Real re, im;
};
using c64 = Complex<f32>;
using c128 = Complex<f64>;

template <class T, class U>
constexpr bool kSame = false;
template <class T>
constexpr bool kSame<T, T> = true;
template <class T, class... Options>
constexpr bool kOneOf = (kSame<T, Options> || ...);

template <class T>
constexpr bool kIsFloat = kOneOf<T, f32, f64>;
template <class T>
constexpr bool kIsNarrowFloat = kOneOf<T, f16, bf16, e4m3, e5m2>;
template <class T>
constexpr bool kIsComplex = kOneOf<T, c64, c128>;
template <class T>
constexpr bool kIsSigned = kOneOf<T, i8, i16, i32, i64>;

template <bool kCondition, class Then, class Else>
struct Choice {
  using Type = Then;
};
template <class Then, class Else>
struct Choice<false, Then, Else> {
  using Type = Else;
};
template <bool kCondition, class Then, class Else>
using If = typename Choice<kCondition, Then, Else>::Type;

template <class T>
using Unsigned = If<sizeof(T) == 1, u8, If<sizeof(T) == 2, u16, If<sizeof(T) == 4, u32, u64>>>;
template <class T>
using Signed = If<sizeof(T) == 1, i8, If<sizeof(T) == 2, i16, If<sizeof(T) == 4, i32, i64>>>;

template <class T>
constexpr bool kIsNameForBits = __is_enum(T);

// The built-in type that holds a T.
template <class T>
using Bits = If<kSame<T, mask>, i32, If<kIsNameForBits<T>, Unsigned<T>, T>>;

template <int kValue>
struct Constant {
  static constexpr int value = kValue;
};

template <int... kIndices>
struct Indices {};
template <int kCount, int... kTail>
AG_DEVICE constexpr auto count_to() {
  if constexpr (kCount == 0) {
    return Indices<kTail...>{};
  } else {
    return count_to<kCount - 1, kCount - 1, kTail...>();
  }
}

template <class T>
AG_DEVICE constexpr T least(T a, T b) {
  return a < b ? a : b;
}
template <class T>
AG_DEVICE constexpr T greatest(T a, T b) {
  return a < b ? b : a;
}
template <class T>
AG_DEVICE constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

// For a part that keeps nothing in work-group memory.
struct Nothing {};

}  // namespace anygemm
