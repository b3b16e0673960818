// Memory for one in-order queue. SYCL has no stream-ordered free, and on a CPU fresh pages cost more than
// most passes over them; but a block can go to the queue's next user with no wait at all.
#pragma once

#include <algorithm>
#include <list>
#include <mutex>
#include <sycl/sycl.hpp>
#include <unordered_map>

namespace anygemm {

inline void* allocate_on(sycl::queue& queue, size_t size) {
  return sycl::aligned_alloc_device(256, size, queue);
}

inline void free_on(sycl::queue& queue, void* address) {
  queue.wait_and_throw();
  sycl::free(address, queue);
}

class Pool {
 public:
  explicit Pool(sycl::queue& queue) : queue_(queue) {}

  void* take(size_t size) {
    const std::lock_guard lock(mutex_);
    const auto fits = [&](void* block) { return size <= sizes_[block] && sizes_[block] <= 2 * size; };
    if (const auto found = std::find_if(idle_.begin(), idle_.end(), fits); found != idle_.end()) {
      void* const block = *found;
      idle_.erase(found);
      idle_bytes_ -= sizes_[block];
      return block;
    }
    void* block = allocate_on(queue_, size);
    if (!block) trim(0), block = allocate_on(queue_, size);
    if (block) sizes_[block] = size;
    return block;
  }

  // False for memory that came from somewhere else.
  bool give(void* block) {
    const std::lock_guard lock(mutex_);
    if (!sizes_.count(block)) return false;
    idle_.push_front(block);
    idle_bytes_ += sizes_[block];
    trim(kIdleBytes);
    return true;
  }

 private:
  static constexpr size_t kIdleBytes = size_t{256} << 20, kIdleBlocks = 8;

  void trim(size_t bytes) {
    while (idle_bytes_ > bytes || idle_.size() > kIdleBlocks) {
      void* const oldest = idle_.back();
      idle_.pop_back();
      idle_bytes_ -= sizes_.extract(oldest).mapped();
      free_on(queue_, oldest);
    }
  }

  sycl::queue& queue_;
  std::mutex mutex_;
  std::unordered_map<void*, size_t> sizes_;
  std::list<void*> idle_;  // the latest first
  size_t idle_bytes_ = 0;
};

}  // namespace anygemm
