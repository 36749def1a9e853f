#include "ops/gemm/hopper/kernel.cuh"
#include "ops/gemm/plan/shards/fp8_variants.h"

template const void* gk::hopper::kernel_in<gk::plan::Fp8Variants>(int index);
