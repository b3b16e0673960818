// An ordered list of launches. A call patches its addresses and scalars into their parameters and queues
// them.
#pragma once

#include <cstring>
#include <memory>
#include <string>
#include <vector>

#include "arguments.hpp"
#include "device.hpp"
#include "openmp.hpp"
#include "process.hpp"
#include "workers.hpp"

namespace anygemm {

struct BadArgument : std::runtime_error {
  using runtime_error::runtime_error;
};

struct Slot {
  static constexpr int kWorkspace = -1, kTables = -2, kKept = -3;

  size_t offset;       // in the parameters
  int argument;        // a position in Arguments, or one of the above
  int64_t shift;       // added to an address
  uint16_t scalar;     // the type to write a scalar as, coded as View::dtype; 0 for an address
  std::string recipe;  // if not empty, the back end's `prepare` fills the slot from this and the address
  std::vector<size_t> rows_at;  // where the recipe holds an open M
  uint64_t prepared = 0;        // the address that it last did that for
};

struct Launch {
  std::shared_ptr<Kernel> kernel;
  uint64_t groups;
  uint32_t items, cluster;
  std::string params;
  std::vector<Slot> slots;
  std::vector<size_t> rows_at;  // where the parameters hold an open M
};

class Program {
 public:
  // `tables` stay on the device for as long as the program lives. `stoppable_seconds` is the estimated time
  // on one thread, or 0 if the kernels cannot be stopped.
  Program(DevicePtr device, std::vector<Launch> launches, size_t workspace_bytes, const std::string& tables,
          double stoppable_seconds)
      : device_(std::move(device)),
        launches_(std::move(launches)),
        workspace_bytes_(workspace_bytes),
        stoppable_seconds_(stoppable_seconds),
        tables_(device_, tables.size(), 0, 0) {
    if (!tables.empty()) {
      device_->call(&AnygemmBackend::copy, nullptr, tables_.address,
                    reinterpret_cast<uint64_t>(tables.data()), tables.size());
    }
    for (Launch& launch : launches_) {
      if (launch.params.size() > sizeof(Params))
        throw BackendError("a kernel has over 4096 bytes of parameters");
      for (const Slot& slot : launch.slots) {
        if (slot.argument == Slot::kTables)
          write_address(slot, tables_.address, launch.params.data() + slot.offset);
      }
    }
  }

  // A copy with this value wherever M was left open. Such a program has no tables.
  std::shared_ptr<Program> with_rows(int64_t rows) const {
    std::vector<Launch> launches = launches_;
    const auto fill = [&](std::string& bytes, const std::vector<size_t>& offsets) {
      for (size_t offset : offsets) std::memcpy(bytes.data() + offset, &rows, sizeof rows);
    };
    for (Launch& launch : launches) {
      fill(launch.params, launch.rows_at);
      for (Slot& slot : launch.slots) {
        fill(slot.recipe, slot.rows_at);
        slot.prepared = 0;
      }
    }
    return std::make_shared<Program>(device_, std::move(launches), workspace_bytes_, "", stoppable_seconds_);
  }

  // `lent` is the address of a workspace that the caller has allocated, or 0 to have the back end do so.
  // `kept` is the address of what has been derived from a constant operand.
  void run(const Arguments& arguments, uintptr_t stream, bool wait, uint64_t lent, uint64_t kept) {
    // Everything that needs Python, or can be the caller's fault, comes before the first launch. The global
    // lock is still held, so each launch's own parameters can remember what has been prepared.
    Params few[kFewLaunches];
    std::vector<Params> many(launches_.size() > kFewLaunches ? launches_.size() : 0);
    Params* const copies = many.empty() ? few : many.data();
    for (size_t i = 0; i < launches_.size(); ++i) {
      Launch& launch = launches_[i];
      for (Slot& slot : launch.slots) {
        if (slot.argument >= 0) patch(slot, arguments[slot.argument], launch.params);
        if (slot.argument == Slot::kKept) patch_address(slot, kept, launch.params);
      }
      std::memcpy(copies[i].bytes, launch.params.data(), launch.params.size());
    }

    // Nothing may be left in flight once the exit has begun.
    const bool blocks = wait || exiting || !device_->queues_work();
    const bool for_pytorch = OpenMp::usable() && arguments.has_host_tensor();
    const uint32_t threads =
        std::min<uint32_t>(thread_limit, for_pytorch ? OpenMp::most_threads() : UINT32_MAX);
    const bool is_long = stoppable_seconds_ > kLongSeconds * threads && blocks && on_main_thread();
    // OpenMP keeps a pool for each thread that calls it, and a long call is made from a new thread.
    const bool on_openmp = for_pytorch && !is_long;
    const auto work = [&](const StopFlag& stop) {
      const AnygemmGrid where{0,       0,           0,
                              threads, &stop.value, on_openmp ? OpenMp::on_threads : Workers::on_threads};
      const Buffer allocated(device_, lent ? 0 : workspace_bytes_, stream, stream);
      launch_all(copies, lent ? lent : allocated.address, stream, where);
      if (blocks) device_->call(&AnygemmBackend::wait, as_stream(stream));
    };
    if (is_long) {
      run_interruptibly([&](const StopFlag& stop) {
        try {
          work(stop);
        } catch (...) {
          device_->settle(as_stream(stream));  // the launches before a failed one still read the flag
          throw;
        }
      });
    } else {
      const Unlocked unlocked(blocks ? nullptr : device_.get(), as_stream(stream));
      work(stop_at_exit);
    }
  }

  size_t workspace_bytes() const { return workspace_bytes_; }

  // Builds the numbers among the arguments into the launches, for `run_on`.
  void fix_numbers(const Arguments& arguments) {
    for (Launch& launch : launches_) {
      for (Slot& slot : launch.slots) {
        if (slot.argument >= 0 && slot.scalar) patch(slot, arguments[slot.argument], launch.params);
      }
    }
  }

  // Runs on the arrays at these addresses, from a thread that need not know Python. Only work on a `stream`
  // is left in flight.
  void run_on(const std::vector<uint64_t>& addresses, uintptr_t stream, uint64_t lent) const {
    std::vector<Params> copies(launches_.size());
    for (size_t i = 0; i < launches_.size(); ++i) {
      std::memcpy(copies[i].bytes, launches_[i].params.data(), launches_[i].params.size());
      for (const Slot& slot : launches_[i].slots) {
        if (slot.argument >= 0 && !slot.scalar)
          write_address(slot, addresses.at(slot.argument), copies[i].bytes + slot.offset);
      }
    }
    const Buffer allocated(device_, lent ? 0 : workspace_bytes_, stream, stream);
    const AnygemmGrid where{0, 0, 0, thread_limit, &stop_at_exit.value, Workers::on_threads};
    launch_all(copies.data(), lent ? lent : allocated.address, stream, where);
    if (!stream) device_->call(&AnygemmBackend::wait, nullptr);
  }

 private:
  static constexpr size_t kFewLaunches = 4;
  // A call that is expected to take longer can be interrupted. The thread that this needs costs under 0.5%.
  static constexpr double kLongSeconds = 0.04;
  struct alignas(128) Params {
    char bytes[4096];
  };

  // `grid` says where groups may run, and each launch fills in the rest.
  void launch_all(Params* copies, uint64_t workspace, uintptr_t stream, AnygemmGrid grid) const {
    for (size_t i = 0; i < launches_.size(); ++i) {
      const Launch& launch = launches_[i];
      for (const Slot& slot : launch.slots) {
        if (slot.argument == Slot::kWorkspace) write_address(slot, workspace, copies[i].bytes + slot.offset);
      }
      grid.groups = launch.groups;
      grid.items = launch.items;
      grid.cluster = launch.cluster;
      device_->call(&AnygemmBackend::launch, as_stream(stream), launch.kernel->handle, &grid, copies[i].bytes,
                    launch.params.size());
    }
  }

  void patch(Slot& slot, const Argument& argument, std::string& params) const {
    if (slot.scalar) return write_scalar(slot.scalar, argument.object.ptr(), params.data() + slot.offset);
    patch_address(slot, argument.view.address, params);
  }

  void patch_address(Slot& slot, uint64_t address, std::string& params) const {
    char* field = params.data() + slot.offset;
    if (slot.recipe.empty()) {
      write_address(slot, address, field);
    } else if (slot.prepared != address) {
      alignas(128) char aligned[ANYGEMM_PREPARED_BYTES];
      write_address(slot, address, aligned);
      std::memcpy(field, aligned, sizeof aligned);
      slot.prepared = address;
    }
  }

  void write_address(const Slot& slot, uint64_t base, char* field) const {
    const uint64_t address = base + slot.shift;
    if (slot.recipe.empty()) {
      std::memcpy(field, &address, sizeof address);
    } else {
      device_->call(&AnygemmBackend::prepare, slot.recipe.data(), address, field);
    }
  }

  static void write_scalar(uint16_t type, PyObject* number, char* field) {
    const int code = type >> 8, size = (type & 0xff) / 8;
    if (code <= dlpack::kUnsigned) {
      // Either sign is taken where sums wrap, but nothing that is wider than the field.
      int overflow;
      const int64_t value = PyLong_AsLongLongAndOverflow(number, &overflow);
      const uint64_t integer =
          overflow > 0 && code == dlpack::kUnsigned && size == 8 ? PyLong_AsUnsignedLongLong(number) : value;
      const bool wide = size == 8 ? overflow && code != dlpack::kUnsigned
                                  : overflow || value < INT32_MIN || value > UINT32_MAX;
      if (wide || overflow < 0) PyErr_SetNone(PyExc_OverflowError);
      std::memcpy(field, &integer, size);
    } else {
      const Py_complex value =
          PyLong_Check(number) ? Py_complex{PyLong_AsDouble(number), 0} : PyComplex_AsCComplex(number);
      const double wide[] = {value.real, value.imag};
      const float narrow[] = {static_cast<float>(value.real), static_cast<float>(value.imag)};
      std::memcpy(field, size == (code == dlpack::kComplex ? 8 : 4) ? static_cast<const void*>(narrow) : wide,
                  size);
    }
    if (!PyErr_Occurred()) return;
    PyErr_Clear();
    throw BadArgument("an integer given as alpha, beta, bias or an epilogue input does not fit in the " +
                      std::to_string(8 * size) + " bits that it is used in; pass it as a float");
  }

  DevicePtr device_;
  std::vector<Launch> launches_;
  size_t workspace_bytes_;
  double stoppable_seconds_;
  Buffer tables_;
};

}  // namespace anygemm
