// The SYCL back end's function table. A token is a sycl::device*, and a stream a sycl::queue*.
#include <signal.h>

#include <array>
#include <atomic>
#include <mutex>
#include <optional>
#include <sycl/sycl.hpp>
#include <unordered_map>

#include "anygemm_backend.h"
#include "cpu.hpp"
#include "images.hpp"
#include "pool.hpp"

namespace anygemm {
namespace {

// Intel's CPU runtime installs its own signal handlers when it starts. This puts the process's back.
class KeepSignalHandlers {
 public:
  KeepSignalHandlers() {
    for (size_t number = 1; number < saved_.size(); ++number) sigaction(number, nullptr, &saved_[number]);
  }
  ~KeepSignalHandlers() {
    for (size_t number = 1; number < saved_.size(); ++number) sigaction(number, &saved_[number], nullptr);
  }

 private:
  std::array<struct sigaction, 32> saved_{};
};

// A kernel belongs to a context, and a caller's queue may bring its own.
class Kernel {
 public:
  Kernel(std::string image, uint32_t shared_bytes) : shared_bytes(shared_bytes), image_(std::move(image)) {}

  sycl::kernel on(const sycl::queue& queue) {
    const sycl::context context = queue.get_context();
    const std::lock_guard lock(mutex_);
    auto found = loaded_.find(context);
    if (found == loaded_.end())
      found = loaded_.emplace(context, load_image(context, queue.get_device(), image_)).first;
    return found->second;
  }

  const uint32_t shared_bytes;
  // On a CPU, what the kernel says of itself when it is first launched.
  std::once_flag asked;
  CpuLaunch::Answer answer{};

 private:
  std::string image_;
  std::mutex mutex_;
  std::unordered_map<sycl::context, sycl::kernel> loaded_;
};

struct Device {
  sycl::queue queue;  // the default stream
  Pool pool{queue};
  // On a CPU, the runtime's threads and a room for each.
  unsigned threads = 0;
  CpuLaunch::Room* rooms = nullptr;
  // Launches on the default stream: how many have been queued, and how many of those are known to have ended.
  std::atomic<uint64_t> queued = 0, ended = 0;

  void await_launches() {
    const uint64_t before = queued;
    if (ended >= before) return;
    queue.wait_and_throw();
    ended = before;
  }
};

sycl::queue& queue_of(void* device, void* stream = nullptr) {
  return stream ? *static_cast<sycl::queue*>(stream) : static_cast<Device*>(device)->queue;
}

Pool& pool_of(void* device) { return static_cast<Device*>(device)->pool; }

void keep_order(sycl::queue& queue) {
  if (!queue.is_in_order()) queue.ext_oneapi_submit_barrier();
}

sycl::queue make_queue(uintptr_t token) {
  const KeepSignalHandlers guard;
  const auto rethrow = [](const sycl::exception_list& errors) {
    for (const std::exception_ptr& error : errors) std::rethrow_exception(error);
  };
  return sycl::queue(*reinterpret_cast<const sycl::device*>(token), rethrow,
                     sycl::property::queue::in_order{});
}

void open(uintptr_t token, void** device) {
  std::unique_ptr<Device> opened(new Device{make_queue(token)});
  const sycl::device its = opened->queue.get_device();
  if (its.is_cpu()) {
    opened->threads = its.get_info<sycl::info::device::max_compute_units>();
    opened->rooms = map_rooms(opened->threads);
  }
  *device = opened.release();
}

void load(void* device, const void* image, size_t size, uint32_t shared_bytes, void** kernel) {
  auto loaded = std::make_unique<Kernel>(std::string(static_cast<const char*>(image), size), shared_bytes);
  loaded->on(queue_of(device));
  *kernel = loaded.release();
}

void unload(void*, void* kernel) { delete static_cast<Kernel*>(kernel); }

void submit(sycl::queue& queue, Kernel& kernel, size_t groups, size_t items, const void* params,
            size_t size) {
  const sycl::kernel loaded = kernel.on(queue);
  syclexp::submit(queue, [&](sycl::handler& handler) {
    handler.set_arg(0, syclexp::raw_kernel_arg(params, size));
    if (kernel.shared_bytes) {
      // The compiler passes an accessor as a pointer, two ranges and an offset. A kernel loaded from an
      // image has no record of that, so the last three are set by hand.
      const size_t tail[] = {kernel.shared_bytes / 16, kernel.shared_bytes / 16, 0};
      handler.set_arg(1, sycl::local_accessor<char, 1>(kernel.shared_bytes, handler));
      for (int i = 0; i < 3; ++i) handler.set_arg(2 + i, syclexp::raw_kernel_arg(&tail[i], sizeof(size_t)));
    }
    handler.parallel_for(sycl::nd_range<1>(groups * items, items), loaded);
  });
  keep_order(queue);
}

// A queue takes several microseconds for each launch, and has threads that fight the program's own. So the
// groups are run by plain calls, if the kernel allows that.
bool call_directly(Device& device, Kernel& kernel, const AnygemmGrid& grid, const void* params, size_t size) {
  std::call_once(kernel.asked, [&] {
    CpuLaunch::Answer queued{};
    const CpuArguments question(params, size, {nullptr, grid.stop, &queued, 0, 0, 0, 0, 1});
    submit(device.queue, kernel, 1, 1, question.bytes, question.size);
    device.queue.wait_and_throw();
    // The answer counts only if a plain call gives it too.
    if (queued.address)
      CpuArguments(params, size, {nullptr, grid.stop, &kernel.answer, 0, 0, 0, 0, 1}).call(queued.address);
  });
  if (!kernel.answer.address) return false;
  device.await_launches();
  on_callers_threads(grid, [&](unsigned first, unsigned end) {
    auto* const room = static_cast<CpuLaunch::Room*>(room_of_thread(kernel.answer.room_bytes));
    const CpuLaunch launch{room, grid.stop, nullptr, 1, unsigned(grid.groups), first, end, 1};
    CpuArguments(params, size, launch).call(kernel.answer.address);
  });
  return true;
}

void launch(void* opened, void* stream, void* handle, const AnygemmGrid* grid, const void* params,
            size_t size) {
  auto& device = *static_cast<Device*>(opened);
  auto& kernel = *static_cast<Kernel*>(handle);
  sycl::queue& queue = queue_of(opened, stream);
  if (!device.rooms) {
    submit(queue, kernel, grid->groups, grid->items, params, size);
  } else if (stream || grid->items > 1 || !call_directly(device, kernel, *grid, params, size)) {
    const unsigned groups = grid->groups;
    // The runtime's threads cannot be limited once it has started, but they can be given fewer groups.
    const unsigned launched = grid->threads < device.threads ? std::min(groups, grid->threads) : groups;
    const CpuArguments on_cpu(
        params, size, {device.rooms, grid->stop, nullptr, device.threads, groups, 0, groups, launched});
    submit(queue, kernel, launched, grid->items, on_cpu.bytes, on_cpu.size);
  } else {
    return;
  }
  if (!stream) ++device.queued;
}

void allocate(void* device, void* stream, size_t size, uint64_t* address) {
  *address = reinterpret_cast<uint64_t>(stream ? allocate_on(queue_of(device, stream), size)
                                               : pool_of(device).take(size));
  if (!*address) throw std::bad_alloc();
}

void wait(void* device, void* stream) {
  stream ? queue_of(device, stream).wait_and_throw() : static_cast<Device*>(device)->await_launches();
}

void release(void* device, void* stream, uint64_t address) {
  void* const block = reinterpret_cast<void*>(address);
  if (stream || !pool_of(device).give(block)) free_on(queue_of(device, stream), block);
}

void copy(void* device, void* stream, uint64_t to, uint64_t from, size_t size) {
  queue_of(device, stream)
      .memcpy(reinterpret_cast<void*>(to), reinterpret_cast<void*>(from), size)
      .wait_and_throw();
}

void mark(void* device, void* stream, int, void** event) {
  *event = new sycl::event(queue_of(device, stream).ext_oneapi_submit_barrier());
}

void poll(void*, void* handle, int block, int* reached) {
  auto& event = *static_cast<sycl::event*>(handle);
  if (block) event.wait_and_throw();
  *reached = event.get_info<sycl::info::event::command_execution_status>() ==
             sycl::info::event_command_status::complete;
}

void forget(void*, void* event) { delete static_cast<sycl::event*>(event); }

using Receiver = void (*)(const char* image, size_t size);

void compile(uintptr_t token, const char* source, const char* const* options, size_t count, bool for_device,
             Receiver receive) {
  const std::string image = compile_image(make_queue(token), source, {options, options + count}, for_device);
  receive(image.data(), image.size());
}

}  // namespace
}  // namespace anygemm

const AnygemmBackend* anygemm_backend() {
  using namespace anygemm;
  static const AnygemmBackend table{ANYGEMM_BACKEND_VERSION,
                                    error_text,
                                    Entry<anygemm::open>::call,
                                    Entry<load>::call,
                                    unload,
                                    nullptr,
                                    Entry<launch>::call,
                                    Entry<allocate>::call,
                                    Entry<release>::call,
                                    Entry<copy>::call,
                                    Entry<anygemm::wait>::call,
                                    Entry<mark>::call,
                                    Entry<poll>::call,
                                    forget,
                                    nullptr};
  return &table;
}

// Called by the Python half. Returns the compiler's complaint, or null after handing the image to `receive`.
extern "C" ANYGEMM_EXPORT const char* anygemm_sycl_compile(uintptr_t token, const char* source,
                                                           const char* const* options, size_t count,
                                                           bool for_device, anygemm::Receiver receive) {
  using namespace anygemm;
  return Entry<compile>::call(token, source, options, count, for_device, receive) == ANYGEMM_OK
             ? nullptr
             : error_text();
}

// dpctl knows neither of these. An Intel GPU's generation is in the high bits of its architecture: 20 for
// Xe2.
extern "C" ANYGEMM_EXPORT unsigned anygemm_sycl_generation(const sycl::device* device) try {
  return static_cast<uint64_t>(device->get_info<anygemm::syclexp::info::device::architecture>()) >> 30 &
         0x3ff;
} catch (const sycl::exception&) {
  return 0;
}
extern "C" ANYGEMM_EXPORT int anygemm_sycl_has_matrix_units(const sycl::device* device) {
  return device->has(sycl::aspect::ext_intel_matrix);
}
