// What a kernel on a CPU device gets beside its parameters: rooms for its stages, and a limit on threads.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <anygemm/cpu_launch.hpp>
#include <cstring>
#include <new>
#include <sycl/sycl.hpp>

#include "anygemm_backend.h"

namespace anygemm {

// The kernel's first argument, and the work-groups to launch.
struct CpuArguments {
  alignas(CpuLaunch) char bytes[4096 + sizeof(CpuLaunch)];
  size_t size, groups;
};

class Cpu {
 public:
  // A room takes memory only as far as kernels have written to it.
  explicit Cpu(const sycl::device& device)
      : threads_(device.get_info<sycl::info::device::max_compute_units>()) {
    void* const rooms = mmap(nullptr, threads_ * sizeof(CpuLaunch::Room), PROT_READ | PROT_WRITE,
                             MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (rooms == MAP_FAILED) throw std::bad_alloc();
    rooms_ = static_cast<CpuLaunch::Room*>(rooms);
  }

  // The runtime's threads cannot be limited once it has started, but they can be given fewer groups.
  void fill(CpuArguments& arguments, const AnygemmGrid& grid, const void* params, size_t size) const {
    const CpuLaunch launch{rooms_, grid.stop, threads_, static_cast<unsigned>(grid.groups)};
    const size_t offset = (size + alignof(CpuLaunch) - 1) / alignof(CpuLaunch) * alignof(CpuLaunch);
    std::memcpy(arguments.bytes, params, size);
    std::memcpy(arguments.bytes + offset, &launch, sizeof launch);
    arguments.size = offset + sizeof launch;
    arguments.groups = grid.threads < threads_ ? std::min<size_t>(grid.groups, grid.threads) : grid.groups;
  }

 private:
  unsigned threads_;
  CpuLaunch::Room* rooms_;
};

}  // namespace anygemm
