// Runs work-groups on threads that are not the runtime's own: the caller's, or those of the program's pool.
// Intel's CPU runtime allows that through cl_intel_exec_by_local_thread.
#pragma once

#include <CL/cl_ext.h>

#include <deque>
#include <mutex>
#include <thread>
#include <unordered_map>

#include "cpu.hpp"
#include "images.hpp"

namespace anygemm {

inline void check_opencl(cl_int status) {
  if (status != CL_SUCCESS) throw std::runtime_error("OpenCL failed with error " + std::to_string(status));
}

// What one thread needs in order to run groups: a queue that runs each launch at once, and a room.
struct Runner {
  cl_command_queue queue;
  CpuLaunch::Room* room;
  std::thread::id last_user;
  bool taken;
};

class Runners {
 public:
  static bool available(const sycl::device& device) {
    return device.is_cpu() && device.get_backend() == sycl::backend::opencl &&
           sycl::opencl::has_extension(device, "cl_intel_exec_by_local_thread");
  }

  explicit Runners(const sycl::queue& queue)
      : context_(sycl::get_native<sycl::backend::opencl>(queue.get_context())),
        device_(sycl::get_native<sycl::backend::opencl>(queue.get_device())) {}

  // Calls use(runner) with one that no other thread has.
  template <class Use>
  void with_one(Use use) {
    const auto give_back = [this](Runner* runner) {
      const std::lock_guard lock(mutex_);
      runner->taken = false;
    };
    const std::unique_ptr<Runner, decltype(give_back)> runner(take(), give_back);
    use(*runner);
  }

 private:
  // A thread gets the runner that it had last if it can, as that one's room is in its core's cache.
  Runner* take() {
    const std::lock_guard lock(mutex_);
    const std::thread::id me = std::this_thread::get_id();
    Runner* found = nullptr;
    for (Runner& runner : runners_) {
      if (!runner.taken && (!found || runner.last_user == me)) found = &runner;
    }
    if (!found) found = &runners_.emplace_back(Runner{new_queue(), map_rooms(1), me, false});
    found->last_user = me;
    found->taken = true;
    return found;
  }

  cl_command_queue new_queue() const {
    const cl_queue_properties properties[] = {CL_QUEUE_PROPERTIES, CL_QUEUE_THREAD_LOCAL_EXEC_ENABLE_INTEL,
                                              0};
    cl_int status;
    const auto queue = OPENCL(clCreateCommandQueueWithProperties)(context_, device_, properties, &status);
    check_opencl(status);
    return queue;
  }

  cl_context context_;
  cl_device_id device_;
  std::mutex mutex_;
  std::deque<Runner> runners_;
};

// An OpenCL kernel holds its own arguments, so each runner needs a copy of it.
class KernelCopies {
 public:
  KernelCopies() = default;
  KernelCopies(const KernelCopies&) = delete;
  ~KernelCopies() {
    for (const auto& [runner, copy] : copies_) OPENCL(clReleaseKernel)(copy);
  }

  // Runs one work-group of one work-item, and returns when it has ended.
  void run(const sycl::kernel& kernel, const Runner& runner, const CpuArguments& arguments) {
    static const auto set_argument = OPENCL(clSetKernelArg);
    static const auto enqueue = OPENCL(clEnqueueNDRangeKernel);
    const cl_kernel copy = copy_for(kernel, runner);
    const size_t one = 1;
    check_opencl(set_argument(copy, 0, arguments.size, arguments.bytes));
    check_opencl(enqueue(runner.queue, copy, 1, nullptr, &one, &one, 0, nullptr, nullptr));
  }

 private:
  cl_kernel copy_for(const sycl::kernel& kernel, const Runner& runner) {
    const std::lock_guard lock(mutex_);
    if (const auto found = copies_.find(&runner); found != copies_.end()) return found->second;
    const cl_kernel original = sycl::get_native<sycl::backend::opencl>(kernel);
    cl_int status;
    const cl_kernel copy = OPENCL(clCloneKernel)(original, &status);
    OPENCL(clReleaseKernel)(original);
    check_opencl(status);
    return copies_[&runner] = copy;
  }

  std::mutex mutex_;
  std::unordered_map<const Runner*, cl_kernel> copies_;
};

}  // namespace anygemm
