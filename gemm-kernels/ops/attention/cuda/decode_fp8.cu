#include "ops/attention/cuda/warp_consumer.cuh"

namespace gk::cuda {

DecodeKernel warp_kernel_for_fp8(DType cache, int shape) {
  return cache == DType::e4m3 ? warp_kernel<DType::e4m3>(shape) : warp_kernel<DType::e5m2>(shape);
}

}  // namespace gk::cuda
