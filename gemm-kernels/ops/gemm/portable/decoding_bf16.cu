#include "ops/gemm/portable/decoding.cuh"

template const void* gk::portable::decoding_kernel_of<gk::DType::bf16>(int index);
