// The atom of Intel's AMX. A block is 2x2 tile registers of 16x16 sums, and a step takes 16 words of K.
//
// Registers 0 to 3 hold the sums, 4 and 5 rows of A, and 6 and 7 columns of B. The instructions are in
// assembly, as g++ 12's intrinsics do not tell the compiler what memory they read.
#pragma once

#include "../universal/cpu_shape.hpp"

#define AG_TILE_LOAD(tile, address, pitch) \
  asm volatile("tileloadd (%0,%1,1), %%tmm" #tile : : "r"(u64(address)), "r"(i64(pitch)) : "memory")
#define AG_TILE_STORE(tile, address, pitch) \
  asm volatile("tilestored %%tmm" #tile ", (%0,%1,1)" : : "r"(u64(address)), "r"(i64(pitch)) : "memory")
#define AG_TILE_PRODUCTS(instruction)                                                            \
  asm volatile(#instruction " %%tmm6, %%tmm4, %%tmm0\n\t" #instruction                           \
                            " %%tmm7, %%tmm4, %%tmm1\n\t" #instruction                           \
                            " %%tmm6, %%tmm5, %%tmm2\n\t" #instruction " %%tmm7, %%tmm5, %%tmm3" \
               :                                                                                 \
               :)

namespace anygemm::x86 {

template <class Config, class A, class B>
class AmxAtom : public universal::TileInMemory<Config> {
  using Base = universal::TileInMemory<Config>;
  static constexpr int kPacking = 4 / sizeof(A), kPitch = Config::kTileK / kPacking + 16;
  static_assert(Config::kBlockM == 32 && Config::kBlockN == 32);

 public:
  struct Memory : Base::Memory {
    alignas(64) u32 shapes[16];
    alignas(64) u32 rows_of_a[32][kPitch];
  };

  template <class Tile>
  AG_DEVICE AmxAtom(const Group& group, Memory& memory, const Tile& tile)
      : Base(group, memory, tile), memory_(memory) {
    // Palette 1, in which each of the eight registers has 16 rows of 64 bytes.
    for (u32& word : memory.shapes) word = 0;
    memory.shapes[0] = 1;
    for (int i = 4; i < 8; ++i) memory.shapes[i] = 64 | 64 << 16;
    memory.shapes[12] = memory.shapes[13] = 0x10101010;
  }

  template <class StageA, class StageB, class Outlet = universal::NoOutlet>
  AG_DEVICE void accumulate(const StageA& stage_a, const StageB& stage_b, int depth, Outlet outlet = {}) {
    const int words = ceil_div(depth, kPacking);
    asm volatile("ldtilecfg (%0)" : : "r"(u64(memory_.shapes)) : "memory");
    this->each_stretch(stage_a, stage_b, outlet, [&](const auto panel, auto stretch, auto& ahead) AG_INLINE {
      const auto a = in_rows(panel, words);
      this->each_block(stage_b, stretch, [&](const auto b, int col) AG_INLINE {
        add_block(a, b.data, words, stretch.row, col, ahead);
      });
    });
    asm volatile("tilerelease" : :);  // or Linux would save the registers at every switch of threads
  }

 private:
  template <int kRowStride>
  using Rows = universal::PackedPanel<u32, kRowStride, 1>;

  template <int kRowStride>
  AG_DEVICE Rows<kRowStride> in_rows(Rows<kRowStride> panel, int) const {
    return panel;
  }

  // An A that is stored by columns is packed across its rows, and a tile register cannot load that.
  AG_DEVICE Rows<kPitch> in_rows(universal::PackedPanel<u32, 1, 32> panel, int words) const {
    constexpr int kLanes = Config::kLanes;
    for (int k = 0; k < ceil_div(words, 16) * 16; k += kLanes) {
      AG_NO_UNROLL
      for (int row = 0; row < 32; row += kLanes) {
        Vec<u32, kLanes> square[kLanes];
        AG_UNROLL
        for (int i = 0; i < kLanes; ++i) square[i] = panel.template across<kLanes>(row, k + i);
        transpose(square);
        AG_UNROLL
        for (int i = 0; i < kLanes; ++i) store(&memory_.rows_of_a[row + i][k], square[i]);
      }
    }
    return {memory_.rows_of_a[0]};
  }

  template <int kRowStride>
  AG_DEVICE void add_block(Rows<kRowStride> a, const u32* b, int words, int row, int col,
                           universal::Lookaheads& ahead) const {
    const int pitch = 4 * this->pitch_;
    if (this->empty_) {
      asm volatile("tilezero %%tmm0\n\ttilezero %%tmm1\n\ttilezero %%tmm2\n\ttilezero %%tmm3" : :);
    } else {
      AG_TILE_LOAD(0, this->at(row, col), pitch);
      AG_TILE_LOAD(1, this->at(row, col + 16), pitch);
      AG_TILE_LOAD(2, this->at(row + 16, col), pitch);
      AG_TILE_LOAD(3, this->at(row + 16, col + 16), pitch);
    }
    AG_NO_UNROLL
    for (int k = 0; k < words; k += 16) {
      AG_TILE_LOAD(4, a.data + k, 4 * kRowStride);
      AG_TILE_LOAD(6, b + 32 * k, 4 * 32);
      AG_TILE_LOAD(7, b + 32 * k + 16, 4 * 32);
      AG_TILE_LOAD(5, a.data + 16 * kRowStride + k, 4 * kRowStride);
      multiply();
      ahead.step();
    }
    AG_TILE_STORE(0, this->at(row, col), pitch);
    AG_TILE_STORE(1, this->at(row, col + 16), pitch);
    AG_TILE_STORE(2, this->at(row + 16, col), pitch);
    AG_TILE_STORE(3, this->at(row + 16, col + 16), pitch);
  }

  AG_DEVICE static void multiply() {
    if constexpr (kSame<A, bf16>) {
      AG_TILE_PRODUCTS(tdpbf16ps);
    } else if constexpr (kIsSigned<A> && kIsSigned<B>) {
      AG_TILE_PRODUCTS(tdpbssd);
    } else if constexpr (kIsSigned<A>) {
      AG_TILE_PRODUCTS(tdpbsud);
    } else if constexpr (kIsSigned<B>) {
      AG_TILE_PRODUCTS(tdpbusd);
    } else {
      AG_TILE_PRODUCTS(tdpbuud);
    }
  }

  Memory& memory_;
};

}  // namespace anygemm::x86
