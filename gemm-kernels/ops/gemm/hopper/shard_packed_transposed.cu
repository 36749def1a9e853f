#include "ops/gemm/hopper/kernel.cuh"
#include "ops/gemm/plan/shards/packed_transposed.h"

template const void* gk::hopper::kernel_in<gk::plan::PackedTransposed>(int index);
