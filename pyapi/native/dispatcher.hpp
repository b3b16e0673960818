// The whole of a repeated call: read the arrays, look up the variant, allocate the results and launch.
#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "arguments.hpp"
#include "program.hpp"

namespace anygemm {

// A variant that needs nothing but its program run.
struct DirectCall {
  std::shared_ptr<Program> program;
  std::vector<std::pair<size_t, py::object>> allocators;  // for the outputs that the caller left out
  std::vector<size_t> given;                              // the other outputs
  py::object stream_handle;                               // None for the default stream
  py::object lender;                                      // None, or a Lender of the workspace
  py::object keeper;             // None, or gives the address of what is derived from the second operand
  py::object written;            // None, or to be called on each given output
  py::object allocation_failed;  // (position, exception); may raise a better one
  py::object package;            // None for a single result, or to be called on a tuple of them
  bool synchronous;

  py::object operator()(Arguments& arguments) const {
    for (const auto& [position, allocate] : allocators) {
      try {
        arguments.replace(position, call_python(allocate), /*fresh=*/true);
      } catch (py::error_already_set& error) {
        allocation_failed(position, error.value());
        throw;
      }
    }
    const py::object loan = lender.is_none() ? lender : call_python(lender);
    const uint64_t workspace = loan.is_none() ? 0 : py::tuple(loan)[0].cast<uint64_t>();
    const uintptr_t stream = stream_handle.is_none() ? 0 : call_python(stream_handle).cast<uintptr_t>();
    const uint64_t kept = keeper.is_none() ? 0 : call_python(keeper, arguments[1].object).cast<uint64_t>();
    program->run(arguments, stream, synchronous, workspace, kept);
    if (!written.is_none()) {
      for (size_t position : given) call_python(written, arguments[position].object);
    }
    if (package.is_none()) return arguments[arguments.size() - 1].object;
    py::tuple results(allocators.size() + given.size());
    for (size_t i = 0; i < results.size(); ++i)
      results[i] = arguments[arguments.size() - results.size() + i].object;
    return call_python(package, results);
  }
};

// The `stream=` of the call that this thread is making, for as long as this object lives.
class ChosenStream {
 public:
  explicit ChosenStream(py::handle stream) : outer_(std::exchange(current_, stream.ptr())) {}
  ~ChosenStream() { current_ = outer_; }
  static py::handle get() { return current_ ? current_ : Py_None; }

 private:
  static inline thread_local PyObject* current_ = nullptr;
  PyObject* outer_;
};

// The variants of one request, by Arguments::key. Python's global lock guards the table.
class Dispatcher {
 public:
  // _core.pyi explains the parameters.
  Dispatcher(py::object name_of, size_t operands, size_t outputs, py::object read, py::object build,
             size_t capacity)
      : name_of_(name_of),
        read_(read),
        build_(build),
        operands_(operands),
        outputs_(outputs),
        capacity_(capacity) {}

  py::object call(const py::tuple& objects, py::handle stream) {
    const ChosenStream chosen(stream);
    Arguments arguments(name_of_, read_.is_none() ? objects : py::tuple(call_python(read_, objects)),
                        operands_, outputs_);
    const std::shared_ptr<const Variant> variant = find(arguments);
    if (variant->direct && stream.is_none()) return (*variant->direct)(arguments);
    return call_python(variant->general, std::move(arguments), stream);
  }

  py::object prepare(const Arguments& arguments) { return find(arguments)->general; }

  void clear() {
    const auto dropped = std::exchange(variants_, {});  // their destructors may run Python code
    order_.clear();
  }

 private:
  struct Variant {
    explicit Variant(const py::object& built)
        : general(built),
          direct(built.attr("direct").cast<std::optional<DirectCall>>()),
          calls_to_review(built.attr("calls_to_review").cast<uint32_t>()) {}

    py::object general;
    std::optional<DirectCall> direct;
    mutable uint32_t calls_to_review;  // 0 if it is final, or is being reviewed
  };

  std::shared_ptr<const Variant> find(const Arguments& arguments) {
    std::string key = arguments.key();
    const auto found = variants_.find(key);
    if (found == variants_.end()) return keep(std::move(key), call_python(build_, Arguments(arguments)));
    const std::shared_ptr<const Variant> variant = found->second;
    if (!variant->calls_to_review || --variant->calls_to_review) return variant;
    return keep(std::move(key), call_python(variant->general.attr("review"), Arguments(arguments)));
  }

  std::shared_ptr<const Variant> keep(std::string key, const py::object& built) {
    const auto variant = std::make_shared<const Variant>(built);
    const auto replaced = std::exchange(variants_[key], variant);  // its destructor may run Python code
    if (!replaced) order_.push_back(std::move(key));
    if (order_.size() > capacity_) {
      const auto dropped = variants_.extract(order_.front());
      order_.pop_front();
    }
    return variant;
  }

  py::object name_of_, read_, build_;
  size_t operands_, outputs_, capacity_;
  std::unordered_map<std::string, std::shared_ptr<const Variant>> variants_;
  std::deque<std::string> order_;  // oldest first
};

}  // namespace anygemm
