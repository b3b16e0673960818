# The driver is opened at run time, so this builds with no CUDA toolkit.
add_library(anygemm_cuda MODULE backend.cpp)
target_link_libraries(anygemm_cuda PRIVATE anygemm_backend_header ${CMAKE_DL_LIBS})
install(TARGETS anygemm_cuda DESTINATION anygemm_cuda)
