/* The native half of a back end: a shared library that exports `anygemm_backend`.
 *
 * Any thread may call any entry, without Python's global lock. A null `stream` is the device's default
 * stream, and work on one stream runs in the order it was given.
 */
#ifndef ANYGEMM_BACKEND_H_
#define ANYGEMM_BACKEND_H_

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define ANYGEMM_BACKEND_VERSION 1
#define ANYGEMM_PREPARED_BYTES 128
#define ANYGEMM_EXPORT __attribute__((visibility("default")))

typedef enum { ANYGEMM_OK, ANYGEMM_FAILED, ANYGEMM_OUT_OF_MEMORY } AnygemmStatus;

typedef struct {
  uint64_t groups;  /* work-groups, in one dimension */
  uint32_t items;   /* work-items in each */
  uint32_t cluster; /* consecutive groups that must run together; 1 for portable kernels */

  /* The rest is for devices that run on the host's processor, and others ignore it. */
  uint32_t threads; /* the most threads that may run groups at once; at least 1 */
  const int* stop; /* never null, and valid until the kernel ends. Once it is not 0, the kernel may give up */
  /* Calls `job` on this thread, and on the others of a pool that the program keeps awake, of which it wants
   * `threads` in all. It returns when all of those calls have. Their stacks may be small. */
  void (*on_program_threads)(void (*job)(void* data), void* data, uint32_t threads);
} AnygemmGrid;

typedef struct {
  uint32_t version;

  /* Why this thread's last call failed. */
  const char* (*error)(void);

  /* `token` is what the back end's Python half put in Device.token. A device is never closed. */
  AnygemmStatus (*open)(uintptr_t token, void** device);

  /* `image` is what the Python half compiled. Each work-group gets `shared_bytes` of memory. */
  AnygemmStatus (*load)(void* device, const void* image, size_t size, uint32_t shared_bytes, void** kernel);
  /* Launches of the kernel may still be queued. */
  void (*unload)(void* device, void* kernel);

  /* Fills an opaque parameter of ANYGEMM_PREPARED_BYTES, such as a tensor map, for the array at `address`.
   * The result must depend on nothing else, as it is reused. May be null. */
  AnygemmStatus (*prepare)(void* device, const void* recipe, uint64_t address, void* slot);
  /* Queues a kernel. `params` may be reused as soon as this returns. */
  AnygemmStatus (*launch)(void* device, void* stream, void* kernel, const AnygemmGrid* grid,
                          const void* params, size_t size);

  /* Memory aligned to 256 bytes. Both take effect in stream order. */
  AnygemmStatus (*allocate)(void* device, void* stream, size_t size, uint64_t* address);
  AnygemmStatus (*release)(void* device, void* stream, uint64_t address);
  /* Between host and device memory, in stream order; complete on return. */
  AnygemmStatus (*copy)(void* device, void* stream, uint64_t to, uint64_t from, size_t size);

  /* Blocks until the stream is idle. */
  AnygemmStatus (*wait)(void* device, void* stream);
  /* An event behind the work queued so far; null if there is nothing that could be waited for. */
  AnygemmStatus (*mark)(void* device, void* stream, int timed, void** event);
  /* Says whether the event has been reached, after waiting for that if `block`. This and `forget` may be null
   * if `mark` never gives an event. */
  AnygemmStatus (*poll)(void* device, void* event, int block, int* reached);
  void (*forget)(void* device, void* event);
  /* Between two timed events that have been reached. May be null: tuning then uses the host's clock. */
  AnygemmStatus (*elapsed)(void* device, void* start, void* end, double* seconds);
} AnygemmBackend;

ANYGEMM_EXPORT const AnygemmBackend* anygemm_backend(void);

#ifdef __cplusplus
}

#include <fenv.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <memory>
#include <new>
#include <stdexcept>
#include <string>

/* For back ends written in C++: Entry<function>::call turns the function's exceptions into a status. */
namespace anygemm {

inline thread_local std::string last_error;
inline const char* error_text() { return last_error.c_str(); }

template <auto kFunction>
struct Entry;

template <class... Args, void (*kFunction)(Args...)>
struct Entry<kFunction> {
  static AnygemmStatus call(Args... args) noexcept {
    try {
      kFunction(args...);
      return ANYGEMM_OK;
    } catch (const std::bad_alloc&) {
      last_error = "out of memory";
      return ANYGEMM_OUT_OF_MEMORY;
    } catch (const std::exception& error) {
      last_error = error.what();
      return ANYGEMM_FAILED;
    }
  }
};

/* Memory for the stages of the groups that this thread runs. It takes pages only as kernels write to it. */
inline void* room_of_thread(size_t size) {
  struct Room {
    const size_t huge_page = 2 << 20, size;
    void* const mapped =
        mmap(nullptr, size + huge_page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    char* const start = static_cast<char*>(mapped) + -reinterpret_cast<uintptr_t>(mapped) % huge_page;

    explicit Room(size_t wanted) : size(wanted + -wanted % huge_page) {
      if (mapped == MAP_FAILED) throw std::bad_alloc();
      madvise(start, size, MADV_HUGEPAGE); /* with small pages, a stage collides with itself in the cache */
    }
    ~Room() { munmap(mapped, size + huge_page); }
  };
  /* A thread that ends leaves its room to the next, as each long call has a new thread. */
  static std::atomic<Room*> spare{nullptr};
  thread_local struct Tenant {
    std::unique_ptr<Room> room{spare.exchange(nullptr)};
    ~Tenant() { delete spare.exchange(room.release()); }
  } tenant;
  if (!tenant.room || tenant.room->size < size) tenant.room.reset(new Room(size));
  return tenant.room->start;
}

/* A program may have set some of its threads to flush subnormals. A result must not depend on which ran it.
 */
class UsualRounding {
 public:
  UsualRounding() { fegetmode(&saved_), fesetmode(FE_DFL_MODE); }
  ~UsualRounding() { fesetmode(&saved_); }

 private:
  femode_t saved_;
};

/* Calls run(first, end) on stretches of a grid's groups, which have one work-item each. */
template <class Run>
void on_callers_threads(const AnygemmGrid& grid, Run run) {
  const uint32_t threads = std::min<uint64_t>(grid.threads, grid.groups);
  if (threads == 1) {
    const UsualRounding rounding;
    return run(0, grid.groups);
  }
  const uint64_t stretch = std::max<uint64_t>(1, grid.groups / (16 * threads));
  std::atomic<uint64_t> next{0}, joined{0}, failures{0};
  std::exception_ptr failure;
  auto job = [&] {
    if (joined++ >= threads) return;
    const UsualRounding rounding;
    try {
      for (uint64_t first; (first = next.fetch_add(stretch)) < grid.groups;)
        run(first, std::min(first + stretch, grid.groups));
    } catch (...) {
      if (failures++ == 0) failure = std::current_exception();
    }
  };
  grid.on_program_threads([](void* data) { (*static_cast<decltype(job)*>(data))(); }, &job, threads);
  if (failure) std::rethrow_exception(failure);
}

}  // namespace anygemm
#endif

#endif
