#include "ops/gemm/hopper/kernel.cuh"

const void* gk::hopper::kernel_of_shard_0(int index) { return find_in_shard<0>(index); }
