// Prefetching for a CPU. An operand's next piece is brought into the second-level cache a line at a time,
// from inside the multiply, so that packing it does not wait for memory.
#pragma once

#include "../kernel.hpp"

namespace anygemm::universal {

class Lookahead {
 public:
  static constexpr int kBytes = 576;  // of one step

  Lookahead() = default;

  // A window whose lines are looked up, or whose elements lie apart, is left to the hardware.
  template <class AnyWindow>
  AG_DEVICE Lookahead(const AnyWindow&, int, int) {}

  // For up to `lines` of the window's lines, from `first` on.
  template <class T, int kAccess>
    requires(kAccess > 0)
  AG_DEVICE Lookahead(const Window<T, kAccess>& window, int first, int lines)
      : line_(u64(window.data) + first * window.pitch * sizeof(T)),
        pitch_(window.pitch * sizeof(T)),
        bytes_(window.length * sizeof(T)),
        lines_(least(lines, window.lines - first)) {
    if (lines_ > 1 && pitch_ <= u64(bytes_))
      bytes_ += (lines_ - 1) * pitch_, lines_ = 1;  // they meet or overlap
  }

  AG_DEVICE void step() {
    if (lines_ <= 0) return;
    const int end = least(offset_ + kBytes, bytes_ + 63);  // a line may start anywhere in a cache line
    AG_NO_UNROLL
    for (; offset_ < end; offset_ += 64) AG_PREFETCH(1, reinterpret_cast<const void*>(line_ + offset_));
    if (offset_ >= bytes_ + 63) offset_ = 0, line_ += pitch_, --lines_;
  }

 private:
  u64 line_ = 0, pitch_ = 0;
  int offset_ = 0, bytes_ = 0, lines_ = 0;
};

// A's next panel; and B's next slab, or in the last slab the results that are about to be written.
struct Lookaheads {
  Lookahead a, b;

  AG_DEVICE void step() { a.step(), b.step(); }
};

}  // namespace anygemm::universal
