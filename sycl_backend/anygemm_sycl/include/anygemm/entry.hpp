// The kernel's entry point: the one place that uses extensions to SYCL 2020, or knows which compiler this is.
#pragma once

// <sycl/sycl.hpp> would add two seconds to every compile.
#define AG_LEAN_SYCL
#include <anygemm/cpu_launch.hpp>
#include <anygemm/vec.hpp>
#include <sycl/ext/oneapi/free_function_kernel_properties.hpp>
#include <sycl/ext/oneapi/free_function_queries.hpp>
#include <sycl/nd_item.hpp>
#if AG_ATOMICS
#include <sycl/atomic_ref.hpp>
#endif

namespace anygemm {

AG_DEVICE f32 native_sqrt(f32 x) { return __builtin_sqrtf(x); }
AG_DEVICE f64 native_sqrt(f64 x) { return __builtin_sqrt(x); }

// The header of sycl::group_barrier would add half a second to every compile.
AG_DEVICE void native_barrier(const sycl::nd_item<1>& item) { item.barrier(); }

// A device without the fp16 aspect drops any kernel that mentions the type, so there software converts.
#if AG_NATIVE_F16
template <int N>
AG_DEVICE Vec<f32, N> native_widen(const Vec<f16, N>& x) {
  return c_cast<f32>(bit_cast<_Float16>(x));
}

template <int N>
AG_DEVICE Vec<f16, N> native_narrow(const Vec<f32, N>& x, f16) {
  return bit_cast<f16>(c_cast<_Float16>(x));
}
#endif

}  // namespace anygemm

#if AG_SUB_GROUP_SIZE
#define AG_SUB_GROUP \
  SYCL_EXT_ONEAPI_FUNCTION_PROPERTY((sycl::ext::oneapi::experimental::sub_group_size<AG_SUB_GROUP_SIZE>))
#else
#define AG_SUB_GROUP
#endif

#define AG_KERNEL_PROPERTIES(items)                                                        \
  AG_SUB_GROUP                                                                             \
  SYCL_EXT_ONEAPI_FUNCTION_PROPERTY((sycl::ext::oneapi::experimental::nd_range_kernel<1>)) \
  SYCL_EXT_ONEAPI_FUNCTION_PROPERTY((sycl::ext::oneapi::experimental::work_group_size<items>))

#if AG_ON_CPU && AG_INTEL_RUNTIME  // where __builtin_prefetch does not compile
#define AG_PREFETCH(level, address) asm volatile("prefetcht" #level " (%0)" : : "r"(anygemm::u64(address)))

namespace anygemm {
template <class T, int N>
  requires(kSimd<N> && sizeof(T) * N == AG_REGISTER_BYTES)
AG_DEVICE void native_settle(const Vec<T, N>& x) {
  asm volatile("" : : "vr"(x.lanes) : "memory");
}

template <int N>
  requires(kSimd<N> && N >= 8 && 4 * N == AG_REGISTER_BYTES)
AG_DEVICE Vec<f32, N> native_permute(const Vec<f32, N>& entries, const Vec<u32, N>& indices) {
  Vec<f32, N> found;
  asm("vpermps %1, %2, %0" : "=vr"(found.lanes) : "vr"(entries.lanes), "vr"(indices.lanes));
  return found;
}
}  // namespace anygemm
#endif

// It uses SYCL's headers and the functions above.
#include <anygemm/platform.hpp>

namespace anygemm {

#if AG_ON_CPU
// If Intel's CPU compiler sees an atomic operation, it vectorises the whole kernel across work-items, even
// for groups of one. That makes 30 times the code.
AG_DEVICE int exchange(int* address, int value) {
#if AG_INTEL_RUNTIME
  int old;
  asm volatile("movl %2, %0; xchgl %0, (%1)" : "=&r"(old) : "r"(u64(address)), "r"(value) : "memory");
  return old;
#else
  return __atomic_exchange_n(address, value, __ATOMIC_ACQ_REL);
#endif
}

// There is a room for each of the runtime's threads, so a free one soon turns up.
AG_DEVICE CpuLaunch::Room& take_room(const CpuLaunch& launch, u32 first_choice) {
  for (u32 number = first_choice;; ++number) {
    CpuLaunch::Room& room = launch.rooms[number % launch.room_count];
    if (!exchange(&room.taken, 1)) return room;
  }
}

template <class Kernel, class Config, class Arguments>
AG_DEVICE void enter(const Arguments& arguments, void* memory) {
  using Shared = typename Kernel::Shared;
  // Intel's runtime moves a kernel that needs more than a room to a stack on the heap by itself.
  constexpr bool kNeedsRoom = Config::kItems == 1 && Config::kSharedBytes == 0 && sizeof(Shared) > 4096 &&
                              sizeof(Shared) <= CpuLaunch::Room::kBytes;
  const auto item = sycl::ext::oneapi::this_work_item::get_nd_item<1>();
  const CpuLaunch& launch = arguments.launch;
  if (launch.question) {
    if constexpr (AG_INTEL_RUNTIME && Config::kItems == 1 && Config::kSharedBytes == 0 &&
                  sizeof(Shared) <= CpuLaunch::Room::kBytes) {
      u64 address;
      asm("leaq __sycl_kernel_anygemm_kernel(%%rip), %0" : "=r"(address));
      *launch.question = {address, __builtin_offsetof(CpuLaunch::Room, bytes) + sizeof(Shared)};
    }
    return;
  }
  u32 first = launch.first + item.get_group(0);
  // This adds zero. PoCL puts barriers of its own into loops that all work-items run alike, and in a group of
  // one it then runs some code twice. It leaves alone whatever depends on the work-item's number.
  if constexpr (Config::kItems == 1 && !AG_INTEL_RUNTIME) first += item.get_local_id(0);
  AG_NO_UNROLL
  for (u32 id = first; id < launch.end; id += launch.step) {
    const Group group(item, Config::kItems, memory, id, launch.groups, launch.stop);
    if constexpr (kNeedsRoom) {
      CpuLaunch::Room& room = take_room(launch, item.get_group(0));
      // Through a generic pointer, the innermost loops would work out each address afresh.
      Shared* const shared = reinterpret_cast<__attribute__((opencl_global)) Shared*>(u64(room.bytes));
      Kernel::run(arguments.params, group, *shared);
      exchange(&room.taken, 0);
    } else {
      Kernel::run(arguments.params, group);
      if constexpr (Config::kItems > 1) group.barrier();  // the next group has the same memory
    }
  }
}

#define AG_ARGUMENTS(Params)   \
  struct Arguments {           \
    Params params;             \
    anygemm::CpuLaunch launch; \
  };
#else
template <class Kernel, class Config, class Params>
AG_DEVICE void enter(const Params& params, void* memory) {
  Kernel::run(params, Group(sycl::ext::oneapi::this_work_item::get_nd_item<1>(), Config::kItems, memory));
}

#define AG_ARGUMENTS(Params) using Arguments = Params;
#endif

}  // namespace anygemm

#if AG_SHARES_MEMORY
// An accessor is the only form of work-group memory that is right on every runtime tried.
#include <sycl/accessor.hpp>

#define AG_ENTRY_POINT(Kernel, Params, Config)                                                 \
  AG_ARGUMENTS(Params)                                                                         \
  extern "C" SYCL_EXTERNAL AG_KERNEL_PROPERTIES(Config::kItems) void anygemm_kernel(           \
      Arguments arguments, sycl::local_accessor<anygemm::Packet<anygemm::u32, 4>, 1> memory) { \
    anygemm::enter<Kernel, Config>(arguments, &memory[0]);                                     \
  }
#else
#define AG_ENTRY_POINT(Kernel, Params, Config)                                                             \
  AG_ARGUMENTS(Params)                                                                                     \
  extern "C" SYCL_EXTERNAL AG_KERNEL_PROPERTIES(Config::kItems) void anygemm_kernel(Arguments arguments) { \
    anygemm::enter<Kernel, Config>(arguments, nullptr);                                                    \
  }
#endif
