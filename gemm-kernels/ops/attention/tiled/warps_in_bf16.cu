#include "ops/attention/tiled/warp_block.cuh"

namespace gk::cuda::tiled {

Kernel warp_kernel_in_bf16(Pass pass, int size, int value_size) {
  return kernel_for<WarpInstance, DType::bf16>(pass, size, value_size);
}

}  // namespace gk::cuda::tiled
