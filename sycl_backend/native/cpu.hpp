// What a kernel on a CPU device gets beside its parameters: rooms for its stages, and the groups to run.
#pragma once

#include <sys/mman.h>

#include <anygemm/cpu_launch.hpp>
#include <cstring>
#include <new>

namespace anygemm {

// A room takes memory only as far as kernels have written to it.
inline CpuLaunch::Room* map_rooms(unsigned count) {
  void* const rooms = mmap(nullptr, count * sizeof(CpuLaunch::Room), PROT_READ | PROT_WRITE,
                           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (rooms == MAP_FAILED) throw std::bad_alloc();
  return static_cast<CpuLaunch::Room*>(rooms);
}

// The kernel's first argument.
struct CpuArguments {
  alignas(CpuLaunch) char bytes[4096 + sizeof(CpuLaunch)];
  size_t size;

  CpuArguments(const void* params, size_t params_size, const CpuLaunch& launch) {
    const size_t offset = (params_size + alignof(CpuLaunch) - 1) / alignof(CpuLaunch) * alignof(CpuLaunch);
    std::memcpy(bytes, params, params_size);
    std::memcpy(bytes + offset, &launch, sizeof launch);
    size = offset + sizeof launch;
  }
};

}  // namespace anygemm
