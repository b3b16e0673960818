// The threads of a work-group that has several work-items. Unlike helpers, all of them must run at once.
#pragma once

#include <pthread.h>

#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <system_error>
#include <utility>

namespace anygemm {

// Threads are started as they are needed, and never end.
class Threads {
 public:
  using Job = std::function<void(unsigned number)>;

  // A forked child has none of its parent's threads, and the pool's locks may be held, so it gets a new pool.
  static Threads& of_process() {
    static Threads* pool = (pthread_atfork(nullptr, nullptr, [] { pool = new Threads; }), new Threads);
    return *pool;
  }

  // Runs the job on `count` threads at once, and returns when all have finished.
  void run(unsigned count, const Job& job) {
    const std::lock_guard one_at_a_time(running_);
    std::unique_lock lock(mutex_);
    for (; started_ < count; ++started_) start();
    job_ = &job;
    untaken_ = unfinished_ = count;
    for (unsigned woken = 0; woken < count; ++woken) work_.notify_one();
    done_.wait(lock, [&] { return unfinished_ == 0; });
    if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
  }

 private:
  void start() {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, 8 << 20);  // whatever `ulimit -s` says
    pthread_t thread;
    const int error = pthread_create(
        &thread, &attributes, [](void* self) { return static_cast<Threads*>(self)->serve(); }, this);
    pthread_attr_destroy(&attributes);
    if (error) throw std::system_error(error, std::generic_category(), "no thread could be started");
  }

  void* serve() {
    std::unique_lock lock(mutex_);
    while (true) {
      work_.wait(lock, [&] { return untaken_ > 0; });
      const unsigned number = --untaken_;
      lock.unlock();
      std::exception_ptr failure;
      try {
        (*job_)(number);
      } catch (...) {
        failure = std::current_exception();
      }
      lock.lock();
      if (failure) failure_ = failure;
      if (--unfinished_ == 0) done_.notify_one();
    }
  }

  std::mutex running_, mutex_;
  std::condition_variable work_, done_;
  const Job* job_ = nullptr;
  std::exception_ptr failure_;
  unsigned started_ = 0, untaken_ = 0, unfinished_ = 0;
};

}  // namespace anygemm
