#pragma once

#include "ops/gemm/plan/instance.h"

namespace gk::plan {

// Packed 8-bit weights.
struct EightBit {
  static constexpr Instance kInstances[] = {
      decoding(DType::bf16, DType::packed_u8, 64, 2),
      decoding(DType::bf16, DType::packed_u8, 128, 2),
      decoding(DType::bf16, DType::packed_u8, 256, 2),
      decoding(DType::f16, DType::packed_u8, 64, 2),
      decoding(DType::f16, DType::packed_u8, 128, 2),
      decoding(DType::f16, DType::packed_u8, 256, 2),
  };
};

}  // namespace gk::plan
