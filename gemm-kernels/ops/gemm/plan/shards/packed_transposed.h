#pragma once

#include "ops/gemm/plan/instance.h"

namespace gk::plan {

// Packed weights whose codes run along N, as in the gradient of a layer's input.
struct PackedTransposed {
  static constexpr Instance kInstances[] = {
      transposed(decoding(DType::bf16, DType::u4, 64, 2)),
      transposed(decoding(DType::bf16, DType::u4, 256, 2)),
      transposed(decoding(DType::bf16, DType::packed_u8, 256, 2)),
      transposed(decoding(DType::f16, DType::u4, 64, 2)),
      transposed(decoding(DType::f16, DType::u4, 256, 2)),
      transposed(decoding(DType::f16, DType::packed_u8, 256, 2)),
  };
};

}  // namespace gk::plan
