// Sinks that gather each patch of the first outputs in shared memory, and write it out in whole lines.
#pragma once

#include "../cuda/sinks.hpp"
#include "ptx.hpp"

namespace anygemm::sm90 {

// Each warp has buffers of its own, so none waits for another. With Config::kTurnsStore the output is stored
// by columns, and so are the buffers. The outputs after the first Config::kStagedOutputs go to the portable
// sink.
template <class Config, class Params, class Epilogue, class Portable>
class StagingSink : public PatchSink<Params, Epilogue, Portable> {
 public:
  using Element = typename decltype(Params::out0)::Element;
  using Buffer = If<Config::kTurnsStore, SwizzledTile<Element, Config::kPatchN, 16>,
                    SwizzledTile<Element, 16, Config::kPatchN>>;

  static constexpr int kOutputs = Config::kStagedOutputs;

  struct Shared : Portable::Shared {
    Buffer buffers[Config::kStoringWarps][Config::kStoreBuffers * kOutputs];
  };

  AG_DEVICE StagingSink(const Params& params, const Group& group, Shared& shared)
      : PatchSink<Params, Epilogue, Portable>{params, Portable(params, group, shared)},
        buffers_(shared.buffers[warp_index() % Config::kStoringWarps]) {}

  template <class Patch, class Acc, class Inputs>
  AG_DEVICE void take(const Patch& patch, const Acc* fragments, const Inputs& inputs) {
    ++taken_;
    __syncwarp();  // the buffer's last contents have left
    AG_UNROLL
    for (int half = 0; half < 2; ++half) {
      const auto span = patch.span(half);
      Epilogue::apply(this->params, span, patch.values(fragments, half), inputs.halves[half],
                      [&](auto output, const auto& tensor, const auto& values) {
                        if constexpr (kOutputs > decltype(output)::value) {
                          stage(buffer(output.value), half, values);
                        } else {
                          this->portable.put(span, tensor, values);
                        }
                      });
    }
  }

 protected:
  AG_DEVICE Buffer& buffer(int output) const {
    return buffers_[taken_ % Config::kStoreBuffers * kOutputs + output];
  }

 private:
  template <int N>
  AG_DEVICE static void stage(Buffer& buffer, int half, const Vec<Element, N>& values) {
    const u32 lane = lane_index();
    if constexpr (Config::kTurnsStore && sizeof(Element) == 2 && N % 8 == 0) {
      AG_UNROLL
      for (int first = 0; first < N; first += 8) {
        const u32 to = shared_address(&buffer) + Buffer::offset(first * 4 + lane, half * 8);
        store_four_matrices_turned(to, __builtin_bit_cast(FourWords, slice<8>(values, first)));
      }
    } else if constexpr (Config::kTurnsStore) {
      AG_UNROLL
      for (int i = 0; i < N; ++i)
        store(buffer.at(i / 2 * 8 + lane % 4 * 2 + i % 2, half * 8 + lane / 4), slice<1>(values, i));
    } else if constexpr (sizeof(Element) == 2 && N % 8 == 0) {
      AG_UNROLL
      for (int first = 0; first < N; first += 8) {
        const u32 to =
            shared_address(&buffer) + Buffer::offset(half * 8 + lane % 8, first * 4 + lane / 8 * 8);
        store_four_matrices(to, __builtin_bit_cast(FourWords, slice<8>(values, first)));
      }
    } else {
      constexpr int kRun = sizeof(Element) == 16 ? 1 : 2;  // it must stay within a chunk of the swizzle
      AG_UNROLL
      for (int i = 0; i < N; i += kRun)
        store<kRun>(buffer.at(half * 8 + lane / 4, i / 2 * 8 + lane % 4 * 2 + i % 2), slice<kRun>(values, i));
    }
  }

  Buffer* buffers_;
  u32 taken_ = 0;
};

// Stores each patch by TMA, whose writes drain behind the next tile's multiply.
template <class Config, class Params, class Epilogue, class Portable>
struct TmaStore : StagingSink<Config, Params, Epilogue, Portable> {
  using Base = StagingSink<Config, Params, Epilogue, Portable>;
  using Base::Base;

  template <class... Args>
  AG_DEVICE void take(const Args&... args) {
    wait_tma_stores<(Config::kStoreBuffers - 1) * Base::kOutputs>();
    Base::take(args...);
  }

  template <class Patch>
  AG_DEVICE void send(const Patch& patch) const {
    fence_async_proxy();
    __syncwarp();
    if (lane_index() == 0) {
      store(patch, this->params.out0_map, 0);
      if constexpr (Base::kOutputs > 1) store(patch, this->params.out1_map, 1);
      if constexpr (Base::kOutputs > 2) store(patch, this->params.out2_map, 2);
    }
  }

  AG_DEVICE void start() const { prefetch_map(this->params.out0_map.map); }

  // Shared memory must outlive the stores that read it.
  AG_DEVICE void finish() const { wait_tma_stores<0>(); }

 private:
  template <class Patch, class Map>
  AG_DEVICE void store(const Patch& patch, const Map& out, int output) const {
    const auto& tile = patch.tile;
    const int row = tile.rows.first + patch.row, col = tile.cols.first + patch.col;
    const int along = (Config::kTurnsStore ? row : col) * kMapElements<typename Base::Element>;
    tma_store(out.map, along, Config::kTurnsStore ? col : row, out.matrix(tile), out.streamed,
              shared_address(&this->buffer(output)));
  }
};

// Stores each patch with plain instructions, for an output that TMA cannot write. Straight from the registers
// one instruction would touch eight rows, and from the buffer it touches one.
template <class Config, class Params, class Epilogue, class Portable>
struct StagedStore : StagingSink<Config, Params, Epilogue, Portable> {
  using StagingSink<Config, Params, Epilogue, Portable>::StagingSink;

  template <class Patch>
  AG_DEVICE void send(const Patch& patch) const {
    __syncwarp();
    store(patch, this->params.out0, 0);
    if constexpr (Config::kStagedOutputs > 1) store(patch, this->params.out1, 1);
    if constexpr (Config::kStagedOutputs > 2) store(patch, this->params.out2, 2);
  }

 private:
  template <class Patch, class Tensor>
  AG_DEVICE void store(const Patch& patch, const Tensor& out, int output) const {
    constexpr int kRun = greatest(1, Tensor::kAccess);
    constexpr int kAcross = least(32, Config::kPatchN / kRun), kDown = least(16, 32 / kAcross);
    const int top = lane_index() / kAcross, first = lane_index() % kAcross * kRun;
    const auto window = out.window(patch.tile).from(patch.row, patch.col + first);
    const auto line_at = lines_of(window, top);
    AG_UNROLL
    for (int down = 0; down < 16; down += kDown) {
      const auto line = line_at(down);
      AG_UNROLL
      for (int along = 0; along < Config::kPatchN; along += kAcross * kRun) {
        const auto values = read<kRun>(this->buffer(output).at((top + down) % 16, first + along));
        if (kAcross > 1 || top < 16) line.store(0, along, values);
      }
    }
  }

  // Single elements are read whether or not they are stored: a branch around each read would serialise them.
  template <int kRun, class T>
  AG_DEVICE static Vec<T, kRun> read(const T* address) {
    if constexpr (kRun == 1 && !kIsComplex<T>) {
      return Vec<T, 1>(*reinterpret_cast<const volatile Bits<T>*>(address));
    } else {
      return load<kRun, kRun>(address);
    }
  }

  // Where rows have to be looked up, each lane does so for one of them.
  template <class Window>
  AG_DEVICE static auto lines_of(const Window& window, int top) {
    if constexpr (requires { requires Window::kLooksUp; }) {
      return [own = window.from(top, 0), top, found = window.destination(lane_index() % 16)](int down) {
        return own.line(down, __shfl_sync(~0u, found, top + down));
      };
    } else {
      return [own = window.from(top, 0)](int down) { return own.line(down); };
    }
  }
};

}  // namespace anygemm::sm90
