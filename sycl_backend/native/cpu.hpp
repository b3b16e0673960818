// What a kernel on a CPU device gets beside its parameters: rooms for its stages, and the groups to run.
#pragma once

#include <sys/mman.h>

#include <anygemm/cpu_launch.hpp>
#include <cstring>
#include <memory>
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
  // Intel's runtime puts sizes of its own after it. For one group of one work-item, all that matter are 1.
  static constexpr size_t kRuntimeBytes = 256;

  alignas(128) char bytes[4096 + sizeof(CpuLaunch) + kRuntimeBytes];
  size_t size;

  CpuArguments(const void* params, size_t params_size, const CpuLaunch& launch) {
    const size_t offset = (params_size + alignof(CpuLaunch) - 1) / alignof(CpuLaunch) * alignof(CpuLaunch);
    std::memcpy(bytes, params, params_size);
    std::memcpy(bytes + offset, &launch, sizeof launch);
    size = offset + sizeof launch;
  }

  // Runs a kernel's machine code as Intel's runtime does: with the arguments, the group's number and a
  // handle.
  void call(uintptr_t address) {
    const size_t group[3] = {};
    std::uninitialized_fill_n(reinterpret_cast<size_t*>(bytes + size), kRuntimeBytes / sizeof(size_t), 1);
    reinterpret_cast<void (*)(const void*, const size_t*, void*)>(address)(bytes, group, nullptr);
  }
};

}  // namespace anygemm
