// Matrix instructions in software, so that a CPU can check all of a kernel but the instruction itself.
//
// Each manual below says which lane holds which element, in the terms of its vendor's specification. It
// is written apart from the atom's record, from which the kernel is arranged. If the two differ, the sums are
// wrong.
#pragma once

#include "../kernel.hpp"

// Every copy of an instruction would bring two barriers, which are slow to compile.
#define AG_UNROLL_INSTRUCTIONS AG_NO_UNROLL

namespace anygemm::software {

// Of an element of A or B, `col` is its k.
struct Place {
  int row, col;
};

// The lanes may compute several products side by side. Most instructions have just one.
template <int kLanes_, int kM_, int kN_, int kK_, int kProducts_ = 1>
struct Manual {
  static constexpr int kLanes = kLanes_, kM = kM_, kN = kN_, kK = kK_, kProducts = kProducts_;

  AG_DEVICE static int product(int lane) { return lane / (kLanes / kProducts); }
};

// PTX ISA, "Matrix fragments for mma.m8n8k4 with .f16". Lanes 0 to 3 and 16 to 19 make the first product.
struct VoltaMma : Manual<32, 8, 8, 4, 4> {
  AG_DEVICE static int product(int lane) { return lane % 16 / 4; }
  AG_DEVICE static Place a(int lane, int i) { return {lane % 4 + (lane < 16 ? 0 : 4), i}; }
  AG_DEVICE static Place b(int lane, int i) { return a(lane, i); }
  AG_DEVICE static Place sums(int lane, int i) {
    return {(lane & 1) + (i & 2) + (lane < 16 ? 0 : 4), (i & 4) + (lane & 2) + (i & 1)};
  }
};

// PTX ISA, the fragments of every later mma. Four lanes share a row, and a register holds kPacking elements.
template <int kM, int kK, int kPacking>
struct Mma : Manual<32, kM, 8, kK> {
  AG_DEVICE static Place a(int lane, int i) {
    const int word = i / kPacking, halves = kM / 8;
    return {lane / 4 + word % halves * 8, (lane % 4 + word / halves * 4) * kPacking + i % kPacking};
  }
  AG_DEVICE static Place b(int lane, int i) {
    return {lane / 4, (lane % 4 + i / kPacking * 4) * kPacking + i % kPacking};
  }
  AG_DEVICE static Place sums(int lane, int i) { return {lane / 4 + i / 2 * 8, lane % 4 * 2 + i % 2}; }
};

// CDNA 2 and 3. A lane has four neighbouring rows of 32-bit sums, but every fourth row of doubles.
template <int kK, bool kDoubles>
struct Mfma : Manual<64, 16, 16, kK> {
  AG_DEVICE static Place a(int lane, int i) { return {lane % 16, lane / 16 * (kK / 4) + i}; }
  AG_DEVICE static Place b(int lane, int i) { return a(lane, i); }
  AG_DEVICE static Place sums(int lane, int i) {
    return {kDoubles ? 4 * i + lane / 16 : 4 * (lane / 16) + i, lane % 16};
  }
};

// RDNA 3. Each half of the wave needs all of A and B, and computes every other row from its own copy.
struct Gfx11Wmma : Manual<32, 16, 16, 16, 2> {
  AG_DEVICE static Place a(int lane, int i) { return {lane % 16, i}; }
  AG_DEVICE static Place b(int lane, int i) { return a(lane, i); }
  AG_DEVICE static Place sums(int lane, int i) { return {2 * i + lane / 16, lane % 16}; }
};

// RDNA 4. The halves of the wave take 8 bytes of a row in turn, which are kRun elements.
template <int kRun>
struct Gfx12Wmma : Manual<32, 16, 16, 16> {
  AG_DEVICE static Place a(int lane, int i) {
    return {lane % 16, (i / kRun * 2 + lane / 16) * kRun + i % kRun};
  }
  AG_DEVICE static Place b(int lane, int i) { return a(lane, i); }
  AG_DEVICE static Place sums(int lane, int i) { return {8 * (lane / 16) + i, lane % 16}; }
};

// Intel's extension. A lane has a column of B and of the sums, and a slice of every row of A.
template <int kLanes, int kK>
struct Dpas : Manual<kLanes, 8, kLanes, kK> {
  static constexpr int kSlice = kK / kLanes;

  AG_DEVICE static Place a(int lane, int i) { return {i / kSlice, lane * kSlice + i % kSlice}; }
  AG_DEVICE static Place b(int lane, int i) { return {lane, i}; }
  AG_DEVICE static Place sums(int lane, int i) { return {i, lane}; }
};

// The lanes put their elements together in the last bytes of work-group memory, and each works out its sums.
template <class Config, class Manual, class A, class B>
class Instruction {
  using Acc = typename Config::Accumulator;

  struct Operands {
    Acc a[Manual::kM][Manual::kK], b[Manual::kN][Manual::kK];
  };

 public:
  template <class WordsA, class WordsB, int kSums>
  AG_DEVICE static Vec<Acc, kSums> apply(const Group& group, const WordsA& a, const WordsB& b,
                                         Vec<Acc, kSums> sums) {
    const int lane = group.item() % Manual::kLanes, sub_group = group.item() / Manual::kLanes;
    Operands* const end =
        reinterpret_cast<Operands*>(static_cast<char*>(group.memory()) + Config::kSharedBytes);
    Operands& operands = end[-1 - (sub_group * Manual::kProducts + Manual::product(lane))];

    put<A>(a, [&](int i) AG_INLINE { return Manual::a(lane, i); }, operands.a);
    put<B>(b, [&](int i) AG_INLINE { return Manual::b(lane, i); }, operands.b);
    group.barrier();
    AG_NO_UNROLL
    for (int i = 0; i < kSums; ++i) {
      const Place place = Manual::sums(lane, i);
      Vec<Acc, 1> sum(sums[i]);
      AG_NO_UNROLL
      for (int k = 0; k < Manual::kK; ++k)
        sum = multiply_add(Vec<Acc, 1>(operands.a[place.row][k]), operands.b[place.col][k], sum);
      sums.set(i, sum[0]);
    }
    group.barrier();
    return sums;
  }

 private:
  template <class T, class Words, class Where, class Matrix>
  AG_DEVICE static void put(const Words& words, Where where, Matrix& matrix) {
    using Elements = Vec<T, sizeof(Words) / sizeof(T)>;
    const Elements elements = __builtin_bit_cast(Elements, words);
    AG_NO_UNROLL
    for (int i = 0; i < Elements::kLanes; ++i)
      matrix[where(i).row][where(i).col] = promote<Acc>(slice<1>(elements, i))[0];
  }
};

}  // namespace anygemm::software
