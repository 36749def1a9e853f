#pragma once

#include "ops/gemm/plan/instance.h"

namespace gk::plan {

// 4-bit weights beside f16.
struct FourBitF16 {
  static constexpr Instance kInstances[] = {
      decoding(DType::f16, 32, 1, 2),
      decoding(DType::f16, 64, 1, 2),
      decoding(DType::f16, 128, 1),
      decoding(DType::f16, 128, 2),
  };
};

}  // namespace gk::plan
