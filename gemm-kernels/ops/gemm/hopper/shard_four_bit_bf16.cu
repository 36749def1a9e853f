#include "ops/gemm/hopper/kernel.cuh"
#include "ops/gemm/plan/shards/four_bit_bf16.h"

template const void* gk::hopper::kernel_in<gk::plan::FourBitBf16>(int index);
