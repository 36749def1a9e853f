#include "ops/attention/hopper/warpgroup_block.cuh"

namespace gk::cuda::tiled {

template <DType kType, Pass kPass, int kSize, int kValueSize>
using WeighingInF16 = MixedInstance<kType, kPass, kSize, kValueSize, DType::f16>;

Kernel warpgroup_kernel_in_e4m3_and_f16(Pass pass, int size, int value_size) {
  return kernel_for<WeighingInF16, DType::e4m3>(pass, size, value_size);
}

Kernel warpgroup_kernel_in_e4m3(Pass pass, int size, int value_size) {
  return kernel_for<WarpgroupInstance, DType::e4m3>(pass, size, value_size);
}

}  // namespace gk::cuda::tiled
