# The native half of the CUDA and HIP back ends. Each compiles it with its own vendor.hpp.
add_library(anygemm_gpu_common INTERFACE)
target_sources(anygemm_gpu_common INTERFACE ${CMAKE_CURRENT_SOURCE_DIR}/backend.cpp)
target_include_directories(anygemm_gpu_common INTERFACE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(anygemm_gpu_common INTERFACE anygemm_backend_header ${CMAKE_DL_LIBS})
