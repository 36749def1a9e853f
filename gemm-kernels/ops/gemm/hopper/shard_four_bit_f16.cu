#include "ops/gemm/hopper/kernel.cuh"
#include "ops/gemm/plan/shards/four_bit_f16.h"

template const void* gk::hopper::kernel_in<gk::plan::FourBitF16>(int index);
