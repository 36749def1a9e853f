#include "ops/gemm/hopper/kernel.cuh"
#include "ops/gemm/plan/shards/small_tiles.h"

template const void* gk::hopper::kernel_in<gk::plan::SmallTiles>(int index);
