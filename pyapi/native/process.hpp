// What calls need to know of the process: its limit on threads, its signals, and its exit.
#pragma once

#include <pybind11/pybind11.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <chrono>
#include <future>
#include <thread>

#include "device.hpp"

namespace anygemm {

namespace py = pybind11;

// It is 0 until the first device is opened.
inline std::atomic<uint32_t> thread_limit{0};

// What AnygemmGrid::stop points to. Kernels read it while another thread raises it.
struct StopFlag {
  int value = 0;
  void raise() { __atomic_store_n(&value, 1, __ATOMIC_SEQ_CST); }
};

// The flag of every call that has none of its own. It is raised once Python has shut down.
inline StopFlag stop_at_exit;

// Python ends a daemon thread that asks for the global lock during shutdown, by unwinding its stack. That
// would run our destructors without the lock, so such a thread sleeps here until the process is gone.
// `step` calls Python's C interface, and so throws nothing.
template <class Step>
void unless_shut_down(Step step) {
  struct Guard {
    bool returned = false;
    ~Guard() {
      while (!returned) pause();
    }
  } guard;
  step();
  guard.returned = true;
}

template <class Value>
py::object as_object(Value&& value) {
  if constexpr (std::is_base_of_v<py::handle, std::decay_t<Value>>) {
    return py::reinterpret_borrow<py::object>(value);
  } else {
    return py::cast(std::forward<Value>(value));
  }
}

// Calls Python code, which may give up the global lock and ask for it again.
template <class... Args>
py::object call_python(py::handle function, Args&&... args) {
  const std::array<py::object, sizeof...(Args)> held{as_object(std::forward<Args>(args))...};
  std::array<PyObject*, sizeof...(Args)> pointers;
  for (size_t i = 0; i != held.size(); ++i) pointers[i] = held[i].ptr();
  PyObject* result;
  unless_shut_down(
      [&] { result = PyObject_Vectorcall(function.ptr(), pointers.data(), pointers.size(), nullptr); });
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// Gives up the global lock while a thread is in a back end. All such threads are in a list, which the lock
// guards, so that the process can wait for them before the back ends' runtimes are torn down.
class Unlocked {
 public:
  // `device` and `stream` say where the thread queues work that it does not wait for.
  explicit Unlocked(const Device* device = nullptr, void* stream = nullptr)
      : device_(device), stream_(stream), next_(first_) {
    first_ = this;
    state_ = PyEval_SaveThread();
  }
  Unlocked(const Unlocked&) = delete;

  ~Unlocked() {
    working_.store(false, std::memory_order_release);
    unless_shut_down([&] { PyEval_RestoreThread(state_); });
    Unlocked** link = &first_;
    while (*link != this) link = &(*link)->next_;
    *link = next_;
  }

  // Runs after Python has shut down. The threads in the list are daemons, and will never get the lock again.
  static void finish_all() {
    stop_at_exit.raise();
    for (const Unlocked* each = first_; each; each = each->next_) {
      while (each->working_) std::this_thread::sleep_for(std::chrono::milliseconds(1));
      if (each->device_) each->device_->settle(each->stream_);
    }
  }

  // A forked child has none of the threads.
  static void forget_all() { first_ = nullptr; }

 private:
  static inline Unlocked* first_ = nullptr;

  const Device* device_;
  void* stream_;
  Unlocked* next_;
  PyThreadState* state_;
  std::atomic<bool> working_{true};
};

// Only this thread runs Python's signal handlers.
inline bool on_main_thread() { return syscall(SYS_gettid) == getpid(); }

// Runs work(stop) on another thread, while this one runs Python's signal handlers. If a handler raises an
// exception, as Ctrl-C's does, the work is told to stop, and the exception is thrown once it has.
template <class Work>
void run_interruptibly(Work work) {
  StopFlag stop;
  // With both policies, the work is left to `get` if no thread can be started.
  auto started = std::make_unique<std::future<void>>(
      std::async(std::launch::async | std::launch::deferred, [&] { work(stop); }));
  const auto still_running = [&] {
    const Unlocked unlocked;
    return started->wait_for(std::chrono::milliseconds(50)) == std::future_status::timeout;
  };
  const int generation = process_generation;
  while (still_running()) {
    const bool raised = PyErr_CheckSignals() != 0;
    if (generation != process_generation) {
      started.release();  // it would wait for a thread that this child does not have
      if (raised) throw py::error_already_set();
      throw BackendError("a signal handler forked the process during this call; make the call again");
    }
    if (raised) {
      py::error_already_set error;
      stop.raise();
      while (still_running()) continue;
      throw error;
    }
  }
  const Unlocked unlocked;
  started->get();
}

}  // namespace anygemm
