// Clang's builtins take vector types of its own, and are told apart by them.
#pragma once

#include "../kernel.hpp"

namespace anygemm {

template <class T, int N>
using ClangVector = T __attribute__((ext_vector_type(N)));

// The same bits, as a vector of T.
template <class T, class From, int N>
AG_DEVICE auto vector_of(const Vec<From, N>& values) {
  return __builtin_bit_cast(ClangVector<T, sizeof values / sizeof(T)>, values);
}

}  // namespace anygemm
