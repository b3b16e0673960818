// anygemm._core: the Python face of the headers beside this file. _core.pyi documents it.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <optional>

#include "arguments.hpp"
#include "device.hpp"
#include "dispatcher.hpp"
#include "process.hpp"
#include "program.hpp"
#include "tabulate.hpp"
#include "view.hpp"
#include "xla.hpp"

namespace anygemm {
namespace {

using namespace py::literals;
using WithoutLock = py::call_guard<Unlocked>;

void raise(const char* name, const std::exception& error) {
  py::set_error(py::module_::import("anygemm_builder.model.errors").attr(name), error.what());
}

void translate(std::exception_ptr thrown) {
  try {
    std::rethrow_exception(thrown);
  } catch (const BackendError& error) {
    raise("BackendError", error);
  } catch (const BadArgument& error) {
    raise("ArgumentError", error);
  } catch (const OutOfMemory& error) {
    raise("OutOfMemoryError", error);
  }
}

void bind_arrays(py::module_& module) {
  py::class_<View>(module, "View")
      .def(py::init([](uint64_t address, uint16_t dtype, Extents shape, Extents strides, Memory memory,
                       bool writable, bool native, py::object owner, std::string digest) {
             if (shape.size() != strides.size())
               throw py::value_error("a view needs one stride for each axis");
             View view{address, dtype, shape, strides, memory, writable, native, owner, digest};
             view.normalise();
             return view;
           }),
           "address"_a, "dtype"_a, "shape"_a, "strides"_a, "memory"_a, py::kw_only(), "writable"_a = true,
           "native"_a = true, "owner"_a = py::none(), "digest"_a = py::bytes())
      .def_readonly("address", &View::address)
      .def_readonly("dtype", &View::dtype)
      .def_property_readonly("shape", [](const View& view) { return py::tuple(py::cast(view.shape)); })
      .def_property_readonly("strides", [](const View& view) { return py::tuple(py::cast(view.strides)); })
      .def_readonly("memory", &View::memory)
      .def_readwrite("writable", &View::writable)
      .def_readonly("native", &View::native)
      .def_readwrite("owner", &View::owner)
      .def_readwrite("digest", &View::digest)
      .def_property_readonly("alignment", &View::alignment)
      .def_static("from_dlpack", &from_dlpack)
      .def(
          "to_dlpack",
          [](const View& view, bool versioned, bool copied) {
            return versioned ? to_dlpack<dlpack::Versioned>(view, copied)
                             : to_dlpack<dlpack::Legacy>(view, copied);
          },
          "versioned"_a, "copied"_a = false);

  py::class_<Arguments>(module, "Arguments")
      .def(py::init<py::object, const py::tuple&, size_t, size_t>())
      .def("copy", [](const Arguments& all) { return all; })
      .def_property_readonly("objects", &Arguments::objects)
      .def("__len__", &Arguments::size)
      .def("__getitem__", [](const Arguments& all, size_t position) { return all[position].object; })
      .def("__setitem__",
           [](Arguments& all, size_t position, py::handle object) { all.replace(position, object, false); })
      .def("view",
           [](const Arguments& all, size_t position) {
             return all[position].kind == Argument::kArray ? std::optional(all[position].view) : std::nullopt;
           })
      .def("key_without_rows",
           [](const Arguments& all) {
             const auto [rows, key] = all.key_without_rows();
             return py::make_tuple(rows, py::bytes(key));
           })
      .def_property_readonly("aliased", &Arguments::aliased)
      .def_property_readonly("twins", &Arguments::twins)
      .def_property_readonly("interleaved", &Arguments::interleaved);

  module.def("tabulate", &tabulate);
  module.def("set_describer", [](py::object describe) { Importers::get().describe = describe; });
  module.def("add_numpy_dtype",
             [](py::object dtype, int code) { Importers::get().numpy_dtypes[dtype] = code; });
  module.def("learn_tensors", [](py::list examples, std::string library, std::vector<Tensors::Gauge> gauges,
                                 std::vector<py::object> alarms, py::object grad_enabled) {
    Importers::get().tensors.learn(examples, library, gauges, alarms, grad_enabled);
  });
  module.def("kind_of_tensors",
             [](const py::tuple& objects) -> int { return Importers::get().tensors.kind_of(objects); });
  module.def("stamp_tensors", [](const py::tuple& objects) {
    const Tensors& tensors = Importers::get().tensors;
    const bool watched = !objects.empty() && tensors.owns(objects[0]) && tensors.watched();
    return watched ? std::nullopt : std::optional(tensors.stamp(objects));
  });
  module.def("chosen_stream", &ChosenStream::get);
}

void bind_devices(py::module_& module) {
  py::class_<Device, DevicePtr>(module, "Device")
      .def(py::init<const std::string&, uintptr_t, bool>())
      .def_property_readonly("has_clock", &Device::has_clock)
      .def("require_usable", &Device::require_usable)
      .def(
          "copy",
          [](const Device& device, uintptr_t stream, uint64_t to, uint64_t from, size_t size) {
            if (size) device.call(&AnygemmBackend::copy, as_stream(stream), to, from, size);
          },
          WithoutLock())
      .def(
          "wait",
          [](const Device& device, uintptr_t stream) {
            device.call(&AnygemmBackend::wait, as_stream(stream));
          },
          WithoutLock());

  py::class_<Kernel, std::shared_ptr<Kernel>>(module, "Kernel")
      .def(py::init<DevicePtr, std::string, uint32_t>());
  py::class_<Buffer>(module, "Buffer")
      .def(py::init([](DevicePtr device, size_t size, uintptr_t stream) {
        return new Buffer(device, size, stream, 0);
      }))
      .def_readonly("address", &Buffer::address);
  py::class_<Event>(module, "Event")
      .def(py::init<DevicePtr, uintptr_t, bool>(), "device"_a, "stream"_a, "timed"_a = false)
      .def("seconds_since", &Event::seconds_since, WithoutLock())
      .def("poll", &Event::poll, WithoutLock());

  py::class_<Slot>(module, "Slot")
      .def(py::init<size_t, int, int64_t, uint16_t, std::string, std::vector<size_t>>());
  py::class_<Launch>(module, "Launch")
      .def(py::init<std::shared_ptr<Kernel>, uint64_t, uint32_t, uint32_t, std::string, std::vector<Slot>,
                    std::vector<size_t>>());
  py::class_<Program, std::shared_ptr<Program>>(module, "Program")
      .def(py::init<DevicePtr, std::vector<Launch>, size_t, std::string, double>())
      .def("with_rows", &Program::with_rows)
      .def("fix_numbers", &Program::fix_numbers)
      .def("run", &Program::run, "arguments"_a, "stream"_a, "wait"_a, "lent"_a = 0, "kept"_a = 0);

  py::class_<DirectCall>(module, "DirectCall")
      .def(py::init<std::shared_ptr<Program>, std::vector<std::pair<size_t, py::object>>, std::vector<size_t>,
                    py::object, py::object, py::object, py::object, py::object, py::object, bool>(),
           "program"_a, "allocators"_a, "given"_a, "stream_handle"_a, "lender"_a, "keeper"_a, "written"_a,
           "allocation_failed"_a, "package"_a, "synchronous"_a);
  py::class_<Dispatcher>(module, "Dispatcher")
      .def(py::init<py::object, size_t, size_t, py::object, py::object, size_t>())
      .def("call", &Dispatcher::call)
      .def("prepare", &Dispatcher::prepare)
      .def("clear", &Dispatcher::clear);

  module.def("xla_handlers", [](py::object prepare) {
    xla::Handlers::get().prepare = std::move(prepare);
    return py::make_tuple(py::capsule(reinterpret_cast<void*>(&xla::Handlers::handle<false>)),
                          py::capsule(reinterpret_cast<void*>(&xla::Handlers::handle<true>)));
  });
  module.def("check_library", [](const std::string& library) { load_table(library); });
}

void bind_process(py::module_& module) {
  module.def("thread_limit", [] { return thread_limit.load(); });
  module.def("set_thread_limit", [](uint32_t limit) { thread_limit = limit; });
  module.def("begin_exit", [] { exiting = true; });
  Py_AtExit(Unlocked::finish_all);
  pthread_atfork(nullptr, nullptr, [] {
    ++process_generation;
    Unlocked::forget_all();
  });
}

}  // namespace
}  // namespace anygemm

// threadpoolctl tells this library from others of its name by this symbol.
extern "C" ANYGEMM_EXPORT uint32_t anygemm_thread_limit() { return anygemm::thread_limit; }

PYBIND11_MODULE(_core, module) {
  pybind11::register_local_exception_translator(anygemm::translate);
  anygemm::bind_arrays(module);
  anygemm::bind_devices(module);
  anygemm::bind_process(module);
}
