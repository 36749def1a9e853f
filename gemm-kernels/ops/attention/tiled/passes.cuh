// The passes and head sizes that each kind of block is compiled for.
#pragma once

#include "ops/attention/tiled/backward.cuh"
#include "ops/attention/tiled/forward.cuh"

namespace gk::cuda::tiled {

template <class T, class Block>
GK_DEVICE void run_pass(const Params& p, Block& block) {
  if constexpr (T::kPass == Pass::forward) {
    attend<T>(p, block);
  } else {
    differentiate<T>(p, block);
  }
}

template <template <DType, Pass, int, int> class Instance, DType kType, int kSize, int kValueSize>
Kernel kernel_of_size([[maybe_unused]] Pass pass) {
  if constexpr (!is_fp8(kType)) {
    if (pass == Pass::queries) return Instance<kType, Pass::queries, kSize, kValueSize>::kernel();
    if constexpr (kSize > 128) {
      if (pass == Pass::values) return Instance<kType, Pass::values, kSize, kValueSize>::kernel();
      if (owns_keys(pass)) return Instance<kType, Pass::keys, kSize, kValueSize>::kernel();
    } else if (owns_keys(pass)) {
      return Instance<kType, Pass::keys_and_values, kSize, kValueSize>::kernel();
    }
  }
  return Instance<kType, Pass::forward, kSize, kValueSize>::kernel();
}

template <template <DType, Pass, int, int> class Instance, DType kType>
Kernel kernel_for(Pass pass, int size, int value_size) {
  if (size <= 64 && value_size <= 64) return kernel_of_size<Instance, kType, 64, 64>(pass);
  if (size <= 128 && value_size <= 128) return kernel_of_size<Instance, kType, 128, 128>(pass);
  if (size <= 192 && value_size <= 128) return kernel_of_size<Instance, kType, 192, 128>(pass);
  return kernel_of_size<Instance, kType, 256, 256>(pass);
}

}  // namespace gk::cuda::tiled
