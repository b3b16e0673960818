cmake_minimum_required(VERSION 3.20)
project(anygemm LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
add_compile_options(-Wall -Wextra)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)

add_subdirectory(pyapi/native)
add_subdirectory(sycl_backend/native)
add_subdirectory(gpu_common/native)
add_subdirectory(cuda_backend/native)
add_subdirectory(hip_backend/native)
add_subdirectory(host_backend/native)
