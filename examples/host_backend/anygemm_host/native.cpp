// The native half. A token is the number of cores. Every launch is over when it returns, so there are no
// streams to keep in order and no events.
#include <anygemm_backend.h>
#include <dlfcn.h>
#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <anygemm/platform.hpp>
#include <atomic>
#include <barrier>
#include <condition_variable>
#include <cstring>
#include <filesystem>
#include <functional>
#include <mutex>
#include <vector>

namespace anygemm {
namespace {

// Runs a job on so many threads at once. They are started as they are needed, and never end.
class Threads {
 public:
  const u32 cores;

  explicit Threads(u32 cores) : cores(cores) {}

  void run(u32 count, const std::function<void(u32)>& job) {
    const std::lock_guard one_at_a_time(running_);
    std::unique_lock lock(mutex_);
    for (; started_ < count; ++started_) start();
    job_ = &job, untaken_ = unfinished_ = count;
    work_.notify_all();
    done_.wait(lock, [&] { return unfinished_ == 0; });
  }

 private:
  void start() {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, 32 << 20);  // a tile and its packed operands are private arrays
    pthread_t thread;
    const int error = pthread_create(
        &thread, &attributes, [](void* self) { return static_cast<Threads*>(self)->serve(); }, this);
    pthread_attr_destroy(&attributes);
    if (error) throw std::system_error(error, std::generic_category(), "no thread could be started");
  }

  void* serve() {
    for (std::unique_lock lock(mutex_);;) {
      work_.wait(lock, [&] { return untaken_ > 0; });
      const u32 number = --untaken_;
      lock.unlock();
      (*job_)(number);
      lock.lock();
      if (--unfinished_ == 0) done_.notify_one();
    }
  }

  std::mutex running_, mutex_;
  std::condition_variable work_, done_;
  const std::function<void(u32)>* job_ = nullptr;
  u32 started_ = 0, untaken_ = 0, unfinished_ = 0;
};

struct Kernel {
  void* library;
  void (*run)(const void* params, const Group& group);
  u32 shared_bytes;
};

void open(uintptr_t cores, void** device) { *device = new Threads(cores); }

void load_image(void*, const void* image, size_t size, uint32_t shared_bytes, void** kernel) {
  std::string path = std::filesystem::temp_directory_path() / "anygemm-XXXXXX";
  const int file = mkstemp(path.data());
  const bool written = file >= 0 && write(file, image, size) == ssize_t(size);
  void* const library = written ? dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL) : nullptr;
  if (file >= 0) close(file), unlink(path.c_str());
  if (!library) throw std::runtime_error(written ? dlerror() : "a kernel could not be written to " + path);
  *kernel = new Kernel{library, reinterpret_cast<decltype(Kernel::run)>(dlsym(library, "anygemm_kernel")),
                       shared_bytes};
}

void unload(void*, void* kernel) {
  dlclose(static_cast<Kernel*>(kernel)->library);
  delete static_cast<Kernel*>(kernel);
}

void launch(void* device, void*, void* handle, const AnygemmGrid* grid, const void* params, size_t) {
  auto& threads = *static_cast<Threads*>(device);
  const auto& kernel = *static_cast<Kernel*>(handle);
  const u32 groups = grid->groups;
  if (grid->items == 1) {  // the cores take groups as they become free
    std::atomic<u32> next = 0;
    return threads.run(std::min(groups, threads.cores), [&](u32) {
      std::vector<char> shared(kernel.shared_bytes);
      for (u32 id; (id = next++) < groups;)
        kernel.run(params, {id, groups, 0, shared.data(), [](void*) {}, nullptr});
    });
  }
  std::vector<char> shared(kernel.shared_bytes);  // one group at a time, with a thread for each work-item
  std::barrier<> barrier(grid->items);
  const auto wait = [](void* at) { static_cast<std::barrier<>*>(at)->arrive_and_wait(); };
  threads.run(grid->items, [&](u32 item) {
    for (u32 id = 0; id < groups; ++id, wait(&barrier))
      kernel.run(params, {id, groups, item, shared.data(), wait, &barrier});
  });
}

void allocate(void*, void*, size_t size, uint64_t* address) {
  if (posix_memalign(reinterpret_cast<void**>(address), 256, size)) throw std::bad_alloc();
}
void release(void*, void*, uint64_t address) { std::free(reinterpret_cast<void*>(address)); }
void copy(void*, void*, uint64_t to, uint64_t from, size_t size) {
  std::memcpy(reinterpret_cast<void*>(to), reinterpret_cast<void*>(from), size);
}

}  // namespace
}  // namespace anygemm

const AnygemmBackend* anygemm_backend() {
  using namespace anygemm;
  static const AnygemmBackend table{
      .version = ANYGEMM_BACKEND_VERSION,
      .error = error_text,
      .open = Entry<anygemm::open>::call,
      .load = Entry<load_image>::call,
      .unload = unload,
      .launch = Entry<launch>::call,
      .allocate = Entry<allocate>::call,
      .release = Entry<release>::call,
      .copy = Entry<copy>::call,
      .wait = [](void*, void*) { return ANYGEMM_OK; },
      .mark = [](void*, void*, int, void** event) { return *event = nullptr, ANYGEMM_OK; },
  };
  return &table;
}
