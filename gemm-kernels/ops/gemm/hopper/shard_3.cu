#include "ops/gemm/hopper/kernel.cuh"

const void* gk::hopper::kernel_of_shard_3(int index) { return find_in_shard<3>(index); }
