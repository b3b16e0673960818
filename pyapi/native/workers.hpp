// The threads that help a caller with a launch on the CPU. The caller starts on the work at once, and they
// join in as they arrive. They spin for a moment after a job, as waking one takes longer than a small
// product.
#pragma once

#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <mutex>
#include <vector>

namespace anygemm {

// Spins until done() holds, and says whether it does. It gives up after a while.
template <class Done>
bool spin_until(Done done) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(200);
  do {
    for (int turn = 0; turn < 32; ++turn) {
      if (done()) return true;
#if defined(__x86_64__)
      __builtin_ia32_pause();
#endif
    }
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

// A number that threads can sleep on.
struct Counter : std::atomic<uint32_t> {
  Counter() : atomic(0) {}
  void sleep_while(uint32_t value) { syscall(SYS_futex, this, FUTEX_WAIT_PRIVATE, value, nullptr); }
  void wake(uint32_t threads) { syscall(SYS_futex, this, FUTEX_WAKE_PRIVATE, threads); }
};

// For a few instructions. A mutex would put the loser of a race to sleep.
class SpinLock {
 public:
  void lock() {
    while (!spin_until([&] { return !held_ && !held_.exchange(true); })) sched_yield();
  }
  void unlock() { held_.store(false, std::memory_order_release); }

 private:
  std::atomic<bool> held_{false};
};

// Threads are started as they are needed, and never end. Several callers may share them.
class Workers {
 public:
  // This is an AnygemmGrid::on_program_threads.
  static void on_threads(void (*function)(void*), void* data, uint32_t threads) {
    // A forked child has none of its parent's threads, and the lock may be held, so it starts afresh.
    static Workers* workers = (pthread_atfork(nullptr, nullptr, [] { workers = new Workers; }), new Workers);
    Job job{function, data, threads - 1, {}};
    workers->offer(job);
    function(data);
    workers->close(job);
  }

 private:
  struct Job {
    void (*function)(void*);
    void* data;
    uint32_t seats;  // for helpers that have yet to come
    Counter helpers;
  };

  void offer(Job& job) {
    const uint32_t seats = job.seats;
    {
      const std::lock_guard lock(lock_);
      while (started_ < seats && start()) ++started_;
      open_.push_back(&job);
      seats_ += seats;
    }
    const uint32_t asleep = asleep_, awake = started_ - asleep;
    if (asleep && awake < seats + busy_) seats_.wake(std::min(seats, seats + busy_ - awake));
  }

  // The caller has found no work left, so it waits only for the helpers that are already in the job.
  void close(Job& job) {
    {
      const std::lock_guard lock(lock_);
      open_.erase(std::find(open_.begin(), open_.end(), &job));
      seats_ -= job.seats;
    }
    if (spin_until([&] { return job.helpers == 0; })) return;
    while (const uint32_t helpers = job.helpers) job.helpers.sleep_while(helpers);
  }

  // If no thread can be started, the caller does all of the work.
  bool start() {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, 8 << 20);  // whatever `ulimit -s` says
    pthread_t thread;
    const int error = pthread_create(
        &thread, &attributes, [](void* self) { return static_cast<Workers*>(self)->serve(); }, this);
    pthread_attr_destroy(&attributes);
    return error == 0;
  }

  void* serve() {
    while (true) {
      if (!spin_until([&] { return seats_ > 0; })) {
        ++asleep_;
        seats_.sleep_while(0);
        --asleep_;
      }
      if (Job* const job = take_seat()) {
        job->function(job->data);
        --busy_;
        if (--job->helpers == 0) job->helpers.wake(1);  // which only names the job, as that may be gone
      }
    }
  }

  Job* take_seat() {
    const std::lock_guard lock(lock_);
    for (Job* const job : open_) {
      if (job->seats == 0) continue;
      --job->seats, --seats_;
      ++job->helpers, ++busy_;
      return job;
    }
    return nullptr;
  }

  SpinLock lock_;
  std::vector<Job*> open_;
  Counter seats_;  // of all open jobs
  std::atomic<uint32_t> started_{0}, asleep_{0}, busy_{0};
};

}  // namespace anygemm
