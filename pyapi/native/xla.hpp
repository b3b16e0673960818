// The handlers that XLA calls from a compiled JAX function. They run on XLA's buffers and stream. A call's
// one attribute is a text that describes it, and Python is needed only the first time that a text is seen.
#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>
#include <vector>

#include "program.hpp"
#include "xla_api.hpp"

namespace anygemm::xla {

struct Prepared {
  std::shared_ptr<Program> program;
  std::vector<int> buffers;  // for each of the program's arguments, its place among XLA's, or -1
};

class Handlers {
 public:
  static Handlers& get() {
    static auto* handlers = new Handlers;  // never destroyed: that would need a live interpreter
    return *handlers;
  }

  py::object prepare;  // (text, ordinal) -> the members of Prepared; the ordinal is -1 for the host

  template <bool kOnGpu>
  static Error* handle(CallFrame* frame) noexcept {
    if (frame->extensions && frame->extensions->type == Extension::kMetadata) {
      Metadata& metadata = *reinterpret_cast<MetadataExtension*>(frame->extensions)->metadata;
      metadata.version = {sizeof(Version), nullptr, 0, 3};
      metadata.traits = 0, metadata.state_type = 0;
      return nullptr;
    }
    try {
      return kOnGpu ? get().run_on_gpu(*frame) : (run(*get().find(*frame, -1), *frame, nullptr, 0), nullptr);
    } catch (const std::exception& error) {
      NewError created{offsetof(NewError, code) + sizeof(int), nullptr, error.what(), NewError::kUnknown};
      return frame->api->new_error(&created);
    }
  }

 private:
  static constexpr size_t kMostKept = 4096;

  Error* run_on_gpu(const CallFrame& frame) {
    const Api& api = *frame.api;
    Query<int32_t> ordinal(frame.context);
    Query<void*> stream(frame.context);
    if (Error* error = api.device_ordinal(&ordinal)) return error;
    if (Error* error = api.stream(&stream)) return error;
    const auto prepared = find(frame, ordinal.value);
    const size_t bytes = prepared->program->workspace_bytes();
    if (!bytes) return run(*prepared, frame, stream.value, 0), nullptr;

    // XLA may hold all of the device's memory. It reuses a block only in the order of this stream, and
    // promises no more than 16 bytes of alignment.
    Allocation workspace{sizeof(Allocation), nullptr, frame.context, bytes + 256, 16, nullptr};
    if (Error* error = api.allocate(&workspace)) return error;
    Release release{sizeof(Release), nullptr, frame.context, bytes + 256, workspace.data};
    const std::unique_ptr<Release, Error* (*)(Release*)> released(&release, api.release);
    run(*prepared, frame, stream.value, (reinterpret_cast<uint64_t>(workspace.data) + 255) / 256 * 256);
    return nullptr;
  }

  static void run(const Prepared& prepared, const CallFrame& frame, void* stream, uint64_t workspace) {
    std::vector<uint64_t> addresses;
    for (const int place : prepared.buffers) {
      const int64_t result = place - frame.arguments.count;
      const Buffer* buffer = place < 0    ? nullptr
                             : result < 0 ? frame.arguments.each[place]
                                          : frame.results.each[result];
      addresses.push_back(buffer ? reinterpret_cast<uint64_t>(buffer->data) : 0);
      if (addresses.back() % 16)
        throw BadArgument("XLA has passed anygemm a buffer that is not aligned to 16 bytes");
    }
    prepared.program->run_on(addresses, reinterpret_cast<uintptr_t>(stream), workspace);
  }

  std::shared_ptr<const Prepared> find(const CallFrame& frame, int ordinal) {
    const Text& attribute = *static_cast<const Text*>(frame.attributes.values[0]);
    const std::string text(attribute.data, attribute.length), key = std::to_string(ordinal) + text;
    {
      const std::lock_guard<std::mutex> lock(mutex_);
      if (const auto known = kept_.find(key); known != kept_.end()) return known->second;
    }
    const auto prepared = from_python(text, ordinal);
    const std::lock_guard<std::mutex> lock(mutex_);
    if (kept_.size() == kMostKept) kept_.erase(kept_.begin());
    return kept_[key] = prepared;
  }

  std::shared_ptr<const Prepared> from_python(const std::string& text, int ordinal) const {
    if (exiting) throw BackendError("the process is ending");
    const py::gil_scoped_acquire locked;
    try {
      const py::tuple found = call_python(prepare, text, ordinal);
      return std::make_shared<Prepared>(
          Prepared{found[0].cast<std::shared_ptr<Program>>(), found[1].cast<std::vector<int>>()});
    } catch (const py::error_already_set& error) {
      throw BackendError(py::str(error.value()));
    }
  }

  std::mutex mutex_;
  std::unordered_map<std::string, std::shared_ptr<const Prepared>> kept_;
};

}  // namespace anygemm::xla
