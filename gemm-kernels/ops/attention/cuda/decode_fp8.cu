#include "ops/attention/cuda/decode.cuh"

namespace gk::cuda {

DecodeKernel decode_kernel_for_fp8(DType cache, int shape) {
  return cache == DType::e4m3 ? decode_kernel<DType::e4m3>(shape)
                              : decode_kernel<DType::e5m2>(shape);
}

}  // namespace gk::cuda
