find_package(Threads REQUIRED)

add_library(anygemm_cpu MODULE backend.cpp)
target_include_directories(anygemm_cpu PRIVATE ../anygemm_cpu/include)
target_link_libraries(anygemm_cpu PRIVATE anygemm_backend_header Threads::Threads ${CMAKE_DL_LIBS})
install(TARGETS anygemm_cpu DESTINATION anygemm_cpu)
