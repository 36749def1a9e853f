# find_package(gemm_kernels) defines the target gemm_kernels::gemm_kernels.
# Every path is relative to this file, so the whole prefix can be copied anywhere.

if(NOT TARGET gemm_kernels::gemm_kernels)
  get_filename_component(_gemm_kernels_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
  add_library(gemm_kernels::gemm_kernels SHARED IMPORTED)
  set_target_properties(gemm_kernels::gemm_kernels PROPERTIES
    IMPORTED_LOCATION "${_gemm_kernels_prefix}/lib/libgemm_kernels.so"
    IMPORTED_SONAME libgemm_kernels.so
    INTERFACE_INCLUDE_DIRECTORIES "${_gemm_kernels_prefix}/include")
  unset(_gemm_kernels_prefix)
endif()
