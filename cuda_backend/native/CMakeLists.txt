# The driver is opened at run time, so this builds with no CUDA toolkit.
add_library(anygemm_cuda MODULE)
target_include_directories(anygemm_cuda PRIVATE .)
target_link_libraries(anygemm_cuda PRIVATE anygemm_gpu_common)
install(TARGETS anygemm_cuda DESTINATION anygemm_cuda)
