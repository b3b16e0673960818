find_package(pybind11 CONFIG REQUIRED)

# All that a back end's native half needs from the core.
add_library(anygemm_backend_header INTERFACE)
target_include_directories(anygemm_backend_header INTERFACE ${CMAKE_CURRENT_SOURCE_DIR}/../anygemm/include)

pybind11_add_module(_core NO_EXTRAS module.cpp)
target_link_libraries(_core PRIVATE anygemm_backend_header ${CMAKE_DL_LIBS})
install(TARGETS _core DESTINATION anygemm)
