#include "ops/gemm/hopper/kernel.cuh"

const void* gk::hopper::kernel_of_shard_1(int index) { return find_in_shard<1>(index); }
