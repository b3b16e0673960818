// A constant B that has been packed once, in panels of kWidth rows that each run through all of K; and the
// copy policy of the CPU shape that reads it in place.
#pragma once

#include "../universal/cpu_copies.hpp"

namespace anygemm {

template <class Tensor, int kWidth>
struct PanelOperand {
  using Element = typename Tensor::Element;
  static constexpr int kAccess = 1;
  static constexpr bool kAlongK = false;

  struct Window {
    const Element* data;  // in the first panel, at the window's first k
    i64 panel_size;
  };

  Tensor tensor;  // whose lines are the values of k

  // A tile starts at a whole panel.
  template <class Tile>
  AG_DEVICE Window window(const Tile& tile, Range rows, Range k) const {
    const auto matrix = tensor.matrix(tile);
    const i64 panel_size = matrix.lines * kWidth;
    return {matrix.data + rows.first / kWidth * panel_size + k.first * kWidth, panel_size};
  }
};

namespace universal {

template <class Config, class Operand, int kRows, int kWidth>
struct ReadPanels : NotedSlab<Operand> {
  using Acc = typename Config::Accumulator;
  using NotedSlab<Operand>::NotedSlab;

  struct Panel {
    const typename Operand::Element* data;

    template <int N>
    AG_DEVICE Vec<Acc, N> across(int row, int k) const {
      return promote<Acc>(load<N>(data + row + k * kWidth));
    }
  };

  struct Stage {
    typename Operand::Window window;

    template <class Use>
    AG_DEVICE void with_panel(int first, Use use) const {
      use(Panel{window.data + first / kWidth * window.panel_size});
    }
  };

  AG_DEVICE void commit(Stage& stage) const { stage.window = this->window; }
};

}  // namespace universal
}  // namespace anygemm
