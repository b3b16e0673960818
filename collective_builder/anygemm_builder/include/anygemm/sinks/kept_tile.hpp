// Room in work-group memory for one value of each element of a tile.
#pragma once

#include "../kernel.hpp"

namespace anygemm {

template <class Config, class T>
class KeptTile {
 public:
  template <class Span, int N>
  AG_DEVICE void put(const Span& span, const Vec<T, N>& values) {
    AG_UNROLL
    for (int lane = 0; lane < N; lane += Span::kRun) {
      T* const to = &values_[span.tile.turn][span.row][span.col + Span::offset(lane)];
      store<kAccess<Span>>(to, slice<Span::kRun>(values, lane));
    }
  }

  template <class Span>
  AG_DEVICE Vec<T, Span::kLanes> get(const Span& span) const {
    Vec<T, Span::kLanes> values;
    AG_UNROLL
    for (int lane = 0; lane < Span::kLanes; lane += Span::kRun) {
      const T* const from = &values_[span.tile.turn][span.row][span.col + Span::offset(lane)];
      splice(values, lane, load<Span::kRun, kAccess<Span>>(from));
    }
    return values;
  }

  AG_DEVICE Vec<T, 1> at(int turn, int row, int col) const { return load<1>(&values_[turn][row][col]); }

 private:
  template <class Span>
  static constexpr int kAccess = least<int>(Span::kRun, sizeof(T) > 4 ? 1 : 2);

  // A CPU's last span may overhang. On a GPU, the padding puts neighbouring rows in different banks.
  alignas(8) alignas(T) T values_[Config::kTurns][Config::kTileM][Config::kTileN + (AG_SIMD ? 16 : 8)];
};

}  // namespace anygemm
