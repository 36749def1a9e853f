#include "ops/gemm/hopper/kernel.cuh"
#include "ops/gemm/plan/shards/four_bit_in_fp8.h"

template const void* gk::hopper::kernel_in<gk::plan::FourBitInFp8>(int index);
