cmake_minimum_required(VERSION 3.25)
project(example LANGUAGES C)

option(EXAMPLE_CUDA "Run on the GPU" OFF)
find_package(gemm_kernels REQUIRED)

add_executable(example example.c)
set_target_properties(example PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
target_link_libraries(example PRIVATE gemm_kernels::gemm_kernels)

if(EXAMPLE_CUDA)
  find_package(CUDAToolkit REQUIRED)
  target_compile_definitions(example PRIVATE EXAMPLE_CUDA)
  target_link_libraries(example PRIVATE CUDA::cudart)
endif()
