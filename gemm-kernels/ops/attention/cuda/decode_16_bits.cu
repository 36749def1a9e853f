#include "ops/attention/cuda/warp_consumer.cuh"

namespace gk::cuda {

DecodeKernel warp_kernel_for_16_bits(DType cache, int shape) {
  return cache == DType::bf16 ? warp_kernel<DType::bf16>(shape) : warp_kernel<DType::f16>(shape);
}

}  // namespace gk::cuda
