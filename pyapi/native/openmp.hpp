// PyTorch's pool of OpenMP threads. They spin for a while after each of its operators, and would take the
// cores from any other threads, so a call on its tensors runs on them instead.
#pragma once

#include <dlfcn.h>

#include <cstdio>
#include <fstream>
#include <string>

#include "anygemm_backend.h"
#include "device.hpp"

namespace anygemm {

class OpenMp {
 public:
  // Finds the runtime that a loaded library links to. GNU's, LLVM's and Intel's all have these two functions.
  static void learn(void* library) {
    if (was_forked()) return;
    most_threads_ = reinterpret_cast<decltype(most_threads_)>(dlsym(library, "omp_get_max_threads"));
    parallel_ = reinterpret_cast<decltype(parallel_)>(dlsym(library, "GOMP_parallel"));
  }

  // In a forked child, GNU's runtime would wait for its parent's threads.
  static bool usable() { return parallel_ && most_threads_ && process_generation == 0; }

  // This follows torch.set_num_threads.
  static uint32_t most_threads() { return most_threads_(); }

  // The whole team is woken, because GNU's runtime ends the threads that a smaller team leaves out.
  static void on_threads(void (*job)(void*), void* data, uint32_t) { parallel_(job, data, 0, 0); }

 private:
  // Linux marks a process that has not called exec since its fork, which may be older than this module.
  static bool was_forked() {
    constexpr unsigned kForkedWithoutExec = 0x40;
    std::string status;
    std::getline(std::ifstream("/proc/self/stat"), status, '\0');
    unsigned flags = 0;  // the seventh field after the program's name
    std::sscanf(status.c_str() + status.rfind(')') + 1, "%*s %*s %*s %*s %*s %*s %u", &flags);
    return flags & kForkedWithoutExec;
  }

  static inline void (*parallel_)(void (*job)(void*), void* data, unsigned threads, unsigned flags) = nullptr;
  static inline int (*most_threads_)() = nullptr;
};

}  // namespace anygemm
