#include "ops/gemm/hopper/kernel.cuh"
#include "ops/gemm/plan/shards/other_types.h"

template const void* gk::hopper::kernel_in<gk::plan::OtherTypes>(int index);
