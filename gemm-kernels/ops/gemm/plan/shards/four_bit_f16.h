#pragma once

#include "ops/gemm/plan/instance.h"

namespace gk::plan {

// 4-bit weights beside f16.
struct FourBitF16 {
  static constexpr Instance kInstances[] = {
      decoding(DType::f16, DType::u4, 32, 2, 2), decoding(DType::f16, DType::u4, 64, 2, 2),
      decoding(DType::f16, DType::u4, 64, 3),    decoding(DType::f16, DType::u4, 128, 2),
      decoding(DType::f16, DType::u4, 128, 3),   decoding(DType::f16, DType::u4, 192, 2),
      decoding(DType::f16, DType::u4, 256, 2),
  };
};

}  // namespace gk::plan
