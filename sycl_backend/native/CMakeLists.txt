execute_process(
  COMMAND ${Python_EXECUTABLE} -c
          "from importlib.metadata import files; print(next(f for f in files('intel-sycl-rt') if f.name == 'libsycl.so').locate().resolve(), end='')"
  OUTPUT_VARIABLE sycl_library
  RESULT_VARIABLE sycl_missing
  ERROR_QUIET)
if(sycl_missing)
  message(STATUS "intel-sycl-rt is not installed: building without the SYCL back end")
  return()
endif()
get_filename_component(sycl_libraries ${sycl_library} DIRECTORY)

add_library(anygemm_sycl MODULE backend.cpp)
target_include_directories(anygemm_sycl SYSTEM PRIVATE ${sycl_libraries}/../include)
target_include_directories(anygemm_sycl PRIVATE ../anygemm_sycl/include)
target_compile_definitions(anygemm_sycl PRIVATE SYCL_DISABLE_FSYCL_SYCLHPP_WARNING)
# No rpath: dpctl is imported first, and it loads libsycl.
target_link_libraries(anygemm_sycl PRIVATE anygemm_backend_header ${sycl_library} ${CMAKE_DL_LIBS})
install(TARGETS anygemm_sycl DESTINATION anygemm_sycl)
