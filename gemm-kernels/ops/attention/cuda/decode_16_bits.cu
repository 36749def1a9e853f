#include "ops/attention/cuda/decode.cuh"

namespace gk::cuda {

DecodeKernel decode_kernel_for_16_bits(DType cache, int shape) {
  return cache == DType::bf16 ? decode_kernel<DType::bf16>(shape)
                              : decode_kernel<DType::f16>(shape);
}

}  // namespace gk::cuda
