#include "ops/gemm/portable/decoding.cuh"

template const void* gk::portable::decoding_kernel_of<gk::DType::f16>(int index);
template const void* gk::portable::decoding_kernel_of<gk::DType::e4m3>(int index);
