#pragma once

#include "ops/gemm/plan/instance.h"

namespace gk::plan {

// 4-bit weights beside bf16.
struct FourBitBf16 {
  static constexpr Instance kInstances[] = {
      decoding(DType::bf16, 32, 1, 2),
      decoding(DType::bf16, 64, 1, 2),
      decoding(DType::bf16, 128, 1),
      decoding(DType::bf16, 128, 2),
  };
};

}  // namespace gk::plan
