#include "ops/gemm/hopper/kernel.cuh"
#include "ops/gemm/plan/shards/eight_bit.h"

template const void* gk::hopper::kernel_in<gk::plan::EightBit>(int index);
