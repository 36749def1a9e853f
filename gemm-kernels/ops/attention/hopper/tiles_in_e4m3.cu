#include "ops/attention/hopper/warpgroup_block.cuh"

namespace gk::cuda::tiled {

Kernel warpgroup_kernel_in_e4m3(Pass pass, int size, int value_size) {
  return kernel_for<WarpgroupInstance, DType::e4m3>(pass, size, value_size);
}

}  // namespace gk::cuda::tiled
