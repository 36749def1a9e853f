#include "ops/attention/hopper/warpgroup_block.cuh"

namespace gk::cuda::tiled {

Kernel warpgroup_kernel_in_f16(Pass pass, int size, int value_size) {
  return kernel_for<WarpgroupInstance, DType::f16>(pass, size, value_size);
}

}  // namespace gk::cuda::tiled
