// PyTorch's pool of OpenMP threads. They spin for a while after each of its operators, and would take the
// cores from any other threads, so a call on its tensors runs on them instead.
#pragma once

#include <dlfcn.h>

#include "anygemm_backend.h"
#include "device.hpp"

namespace anygemm {

class OpenMp {
 public:
  // Finds the runtime that a loaded library links to. GNU's, LLVM's and Intel's all have these two functions.
  static void learn(void* library) {
    most_threads_ = reinterpret_cast<decltype(most_threads_)>(dlsym(library, "omp_get_max_threads"));
    parallel_ = reinterpret_cast<decltype(parallel_)>(dlsym(library, "GOMP_parallel"));
  }

  // In a forked child, GNU's runtime would wait for its parent's threads.
  static bool usable() { return parallel_ && most_threads_ && process_generation == 0; }

  // This follows torch.set_num_threads.
  static uint32_t most_threads() { return most_threads_(); }

  // The whole team is woken, because GNU's runtime ends the threads that a smaller team leaves out.
  static void on_each_thread(void (*job)(void*), void* data) { parallel_(job, data, 0, 0); }

 private:
  static inline void (*parallel_)(void (*job)(void*), void* data, unsigned threads, unsigned flags) = nullptr;
  static inline int (*most_threads_)() = nullptr;
};

}  // namespace anygemm
