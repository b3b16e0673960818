# The runtime is opened at run time, so this builds with no ROCm.
add_library(anygemm_hip MODULE queries.cpp)
target_include_directories(anygemm_hip PRIVATE .)
target_link_libraries(anygemm_hip PRIVATE anygemm_gpu_common)
install(TARGETS anygemm_hip DESTINATION anygemm_hip)
