// What the portable headers need from a device, in standard SYCL 2020.
#pragma once

#include <anygemm/vec.hpp>

// An entry point may include just what is used, and bring these functions, whose headers take the longest to
// compile.
#ifndef AG_LEAN_SYCL
#include <sycl/sycl.hpp>

namespace anygemm {
AG_DEVICE f32 native_sqrt(f32 x) { return sycl::sqrt(x); }
AG_DEVICE f64 native_sqrt(f64 x) { return sycl::sqrt(x); }
AG_DEVICE void native_barrier(const sycl::nd_item<1>& item) { sycl::group_barrier(item.get_group()); }
}  // namespace anygemm
#endif

namespace anygemm {

class Group {
 public:
  AG_DEVICE Group(sycl::nd_item<1> item, u32 items, void* memory)
      : Group(item, items, memory, item.get_group(0), item.get_group_range(0), nullptr) {}

  // A work-group that stands in for group `id` of `count`, and that the host can stop.
  AG_DEVICE Group(sycl::nd_item<1> item, u32 items, void* memory, u32 id, u32 count, const int* stop)
      : item_(item), items_(items), id_(id), count_(count), memory_(memory), stop_(stop) {}

  AG_DEVICE u32 id() const { return id_; }
  AG_DEVICE u32 count() const { return count_; }
  // A lone work-item must not ask, or a CPU's compiler vectorises the whole kernel across work-items.
  AG_DEVICE u32 item() const { return items_ == 1 ? 0 : item_.get_local_id(0); }
  AG_DEVICE void* memory() const { return memory_; }
  AG_DEVICE void barrier() const {
    if (items_ > 1) native_barrier(item_);
  }
  AG_DEVICE void await_inputs() const {}  // a kernel starts only when the one before it has ended
  AG_DEVICE bool stopped() const { return stop_ && *stop_; }

 private:
  sycl::nd_item<1> item_;
  u32 items_, id_, count_;
  void* memory_;
  const volatile int* stop_;
};

#if AG_ATOMICS
template <class T, int N, int kAligned>
AG_DEVICE void atomic_add(T* address, const Vec<T, N>& values, Constant<kAligned>) {
  using Atomic = sycl::atomic_ref<T, sycl::memory_order::relaxed, sycl::memory_scope::device,
                                  sycl::access::address_space::global_space>;
  AG_UNROLL
  for (int i = 0; i < N; ++i) Atomic(address[i]).fetch_add(values[i]);
}
#endif

}  // namespace anygemm
