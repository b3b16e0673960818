// The host back end's function table. Every launch is over when it returns, so there are no streams to keep
// in order and no events.
#include <anygemm_backend.h>
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <anygemm/group.hpp>
#include <atomic>
#include <cstring>
#include <memory>
#include <new>
#include <string>
#include <system_error>
#include <vector>

#include "threads.hpp"

namespace anygemm {
namespace {

struct Kernel {
  void* library;
  void (*run)(const void* params, const Group& group);
  uint32_t shared_bytes;
  size_t private_bytes;
};

void open(uintptr_t, void** device) { *device = nullptr; }

// A path to an open file that no earlier call has given. dlopen takes a path that it has seen before for the
// same library, and the number of a file is used again once it is closed.
std::string new_path_to(int file) {
  static std::atomic<uint64_t> count = 0;
  std::string path = "/proc/self/fd/";
  for (uint64_t bits = ++count; bits; bits /= 2) path += bits % 2 ? "./" : "/";
  return path + std::to_string(file);
}

// The image goes into a file in memory, as the temporary folder may be missing or may forbid running code.
void load_image(void*, const void* image, size_t size, uint32_t shared_bytes, void** kernel) {
  const int file = memfd_create("anygemm-kernel", MFD_CLOEXEC);
  const bool written = file >= 0 && write(file, image, size) == ssize_t(size);
  const std::error_code error(errno, std::generic_category());
  void* const library = written ? dlopen(new_path_to(file).c_str(), RTLD_NOW | RTLD_LOCAL) : nullptr;
  if (file >= 0) close(file);
  if (!written) throw std::system_error(error, "a kernel could not be put in a file in memory");
  if (!library) throw std::runtime_error(dlerror());
  *kernel = new Kernel{library, reinterpret_cast<decltype(Kernel::run)>(dlsym(library, "anygemm_kernel")),
                       shared_bytes, *static_cast<const size_t*>(dlsym(library, "anygemm_private_bytes"))};
}

void unload(void*, void* kernel) {
  dlclose(static_cast<Kernel*>(kernel)->library);
  delete static_cast<Kernel*>(kernel);
}

// For groups of one work-item: the threads take groups as they become free.
void share_out_groups(const Kernel& kernel, const AnygemmGrid& grid, const void* params) {
  const unsigned groups = grid.groups;
  on_callers_threads(grid, [&](unsigned first, unsigned end) {
    const size_t size = std::max<size_t>(kernel.shared_bytes, kernel.private_bytes);
#ifdef __SANITIZE_ADDRESS__  // it sees an overrun of the heap, but not one inside a thread's room
    void* const memory = operator new(size, std::align_val_t(4096));
    const std::shared_ptr<void> owner(memory, [](void* at) { operator delete(at, std::align_val_t(4096)); });
#else
    void* const memory = room_of_thread(size);
#endif
    for (unsigned id = first; id < end; ++id)
      kernel.run(params, {id, groups, 0, memory, [](void*) {}, nullptr, grid.stop});
  });
}

// For larger groups: one group at a time, with a thread for each work-item.
void run_groups_in_turn(const Kernel& kernel, const AnygemmGrid& grid, const void* params) {
  const unsigned groups = grid.groups;
  std::vector<char> shared(kernel.shared_bytes);
  pthread_barrier_t barrier;
  pthread_barrier_init(&barrier, nullptr, grid.items);
  const auto wait = [](void* at) { pthread_barrier_wait(static_cast<pthread_barrier_t*>(at)); };
  Threads::of_process().run(grid.items, [&](unsigned item) {
    for (unsigned id = 0; id < groups; ++id) {
      kernel.run(params, {id, groups, item, shared.data(), wait, &barrier, grid.stop});
      wait(&barrier);
    }
  });
  pthread_barrier_destroy(&barrier);
}

void launch(void*, void*, void* kernel, const AnygemmGrid* grid, const void* params, size_t) {
  const auto run = grid->items == 1 ? share_out_groups : run_groups_in_turn;
  run(*static_cast<Kernel*>(kernel), *grid, params);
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
      .prepare = nullptr,
      .launch = Entry<launch>::call,
      .allocate = Entry<allocate>::call,
      .release = Entry<release>::call,
      .copy = Entry<copy>::call,
      .wait = [](void*, void*) { return ANYGEMM_OK; },
      .mark = [](void*, void*, int, void** event) { return *event = nullptr, ANYGEMM_OK; },
      .poll = nullptr,
      .forget = nullptr,
      .elapsed = nullptr,
  };
  return &table;
}
