// From SYCL source to an image that can be kept on disk, and from an image to a kernel.
//
// An image is the size of the SPIR-V, the SPIR-V, and on OpenCL the device's own binary, which loads in a
// millisecond where SPIR-V would be compiled again.
#pragma once

#include <dlfcn.h>

#include <cstring>
#include <stdexcept>
#include <string>
#include <sycl/backend/opencl.hpp>
#include <sycl/sycl.hpp>
#include <vector>

namespace anygemm {

namespace syclexp = sycl::ext::oneapi::experimental;

constexpr const char* kEntryPoint = "anygemm_kernel";
constexpr const char* kEntrySymbol = "__sycl_kernel_anygemm_kernel";

// SYCL has loaded OpenCL if it has an OpenCL device, so the library is not linked.
inline void* opencl_symbol(const char* name) {
  static void* library = dlopen("libOpenCL.so.1", RTLD_NOW);
  void* symbol = library ? dlsym(library, name) : nullptr;
  if (!symbol) throw std::runtime_error(std::string("libOpenCL.so.1 does not provide ") + name);
  return symbol;
}
#define OPENCL(name) reinterpret_cast<decltype(&name)>(opencl_symbol(#name))

// Empty unless the program was built for exactly one device.
inline std::string opencl_binary(const sycl::kernel& kernel) {
  const cl_kernel native = sycl::get_native<sycl::backend::opencl>(kernel);
  cl_program program = nullptr;
  size_t size = 0;
  OPENCL(clGetKernelInfo)(native, CL_KERNEL_PROGRAM, sizeof program, &program, nullptr);
  OPENCL(clGetProgramInfo)(program, CL_PROGRAM_BINARY_SIZES, sizeof size, &size, nullptr);
  std::string binary(size, '\0');
  char* data = binary.data();
  if (size && OPENCL(clGetProgramInfo)(program, CL_PROGRAM_BINARIES, sizeof data, &data, nullptr))
    binary.clear();
  OPENCL(clReleaseKernel)(native);
  return binary;
}

inline std::optional<sycl::kernel> from_opencl_binary(const sycl::context& context,
                                                      const sycl::device& device, std::string_view binary) {
  const cl_device_id id = sycl::get_native<sycl::backend::opencl>(device);
  const cl_context native_context = sycl::get_native<sycl::backend::opencl>(context);
  const auto* data = reinterpret_cast<const unsigned char*>(binary.data());
  const size_t size = binary.size();
  const cl_program program =
      OPENCL(clCreateProgramWithBinary)(native_context, 1, &id, &size, &data, nullptr, nullptr);
  OPENCL(clReleaseContext)(native_context);
  if (!program) return std::nullopt;
  OPENCL(clBuildProgram)(program, 1, &id, "", nullptr, nullptr);
  const cl_kernel native = OPENCL(clCreateKernel)(program, kEntrySymbol, nullptr);
  std::optional<sycl::kernel> kernel;
  if (native) {
    kernel = sycl::make_kernel<sycl::backend::opencl>(native, context);
    OPENCL(clReleaseKernel)(native);
  }
  OPENCL(clReleaseProgram)(program);
  return kernel;
}

inline std::string image_of(const std::vector<std::byte>& spirv) {
  const uint64_t size = spirv.size();
  std::string image(reinterpret_cast<const char*>(&size), sizeof size);
  return image.append(reinterpret_cast<const char*>(spirv.data()), size);
}

// Without `for_queue`, it stops at SPIR-V, which may then use instructions that the queue's device lacks.
inline std::string compile_image(const sycl::queue& queue, const std::string& source,
                                 std::vector<std::string> options, bool for_queue) {
  auto text =
      syclexp::create_kernel_bundle_from_source(queue.get_context(), syclexp::source_language::sycl, source);
  if (!for_queue) {
    options.push_back("-fsycl-device-code-split=off");  // or an image with no kernel comes first
    auto object =
        syclexp::compile(text, {queue.get_device()}, syclexp::properties{syclexp::build_options{options}});
    // The getter is declared only for executables, but reads an object just as well.
    return image_of(object.begin()->ext_oneapi_get_backend_content<sycl::bundle_state::executable>());
  }
  auto bundle =
      syclexp::build(text, {queue.get_device()}, syclexp::properties{syclexp::build_options{options}});
  const sycl::kernel kernel = bundle.ext_oneapi_get_kernel(kEntryPoint);
  std::string image = image_of(bundle.begin()->ext_oneapi_get_backend_content());
  if (queue.get_backend() == sycl::backend::opencl) image += opencl_binary(kernel);
  return image;
}

inline sycl::kernel load_image(const sycl::context& context, const sycl::device& device,
                               std::string_view image) {
  uint64_t size;
  std::memcpy(&size, image.data(), sizeof size);
  const std::string_view binary = image.substr(sizeof size + size);
  if (!binary.empty() && device.get_backend() == sycl::backend::opencl) {
    if (auto kernel = from_opencl_binary(context, device, binary)) return *kernel;
  }
  const auto* first = reinterpret_cast<const std::byte*>(image.data()) + sizeof size;
  auto spirv = syclexp::create_kernel_bundle_from_source(context, syclexp::source_language::spirv,
                                                         std::vector<std::byte>(first, first + size));
  return syclexp::build(spirv, {device}).ext_oneapi_get_kernel(kEntrySymbol);
}

}  // namespace anygemm
