#include "ops/gemm/hopper/kernel.cuh"
#include "ops/gemm/plan/shards/large_tiles.h"

template const void* gk::hopper::kernel_in<gk::plan::LargeTiles>(int index);
