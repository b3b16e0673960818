// What lies outside an image, where that is not zeros. It is found by arithmetic, so no padded copy is made.
#pragma once

#include "../vec.hpp"

namespace anygemm {

// For the pixels a b c d, what comes before them.
enum class Boundary : i64 {
  kFill,     // one value
  kWrap,     // ... b c d | a b c d
  kSymm,     // ... c b a | a b c d
  kNearest,  // ... a a a | a b c d
  kMirror,   // ... d c b | a b c d
};

// Few reads are outside an image, so the boundary is a value, and one kernel serves them all.
struct Border {
  struct Bytes {
    u64 words[2];
  };

  Boundary boundary;
  Bytes fill;  // starts with a number of the accumulator's type

  AG_DEVICE bool is_filled() const { return boundary == Boundary::kFill; }

  template <class T>
  AG_DEVICE Vec<T, 1> fill_value() const {
    struct Values {
      Bits<T> each[sizeof(Bytes) / sizeof(T)];
    };
    return __builtin_bit_cast(Values, fill).each[0];
  }

  // The pixel that is repeated at `index`, however far outside that is. With kFill it is `index` itself.
  AG_DEVICE i64 source(i64 index, i64 size) const {
    if (u64(index) < u64(size) || is_filled()) return index;
    if (boundary == Boundary::kNearest || size == 1) return index < 0 ? 0 : size - 1;
    const i64 period = boundary == Boundary::kWrap ? size : 2 * size - 2 * (boundary == Boundary::kMirror);
    const i64 phase = index < 0 ? period - 1 - u64(-1 - index) % period : u64(index) % period;
    return phase < size ? phase : period - phase - (boundary == Boundary::kSymm);
  }

  // The same for a line of `length` elements, in which each pixel has kChannels adjacent ones.
  template <int kChannels>
  AG_DEVICE i64 source_element(i64 index, i64 length) const {
    const i64 channel = (index % kChannels + kChannels) % kChannels;
    return source((index - channel) / kChannels, length / kChannels) * kChannels + channel;
  }
};

}  // namespace anygemm
