#pragma once

#include "ops/gemm/plan/instance.h"

namespace gk::plan {

// 4-bit weights that are multiplied in FP8.
struct FourBitInFp8 {
  static constexpr Instance kInstances[] = {
      decoding(DType::e4m3, DType::u4, 32, 2, 2), decoding(DType::e4m3, DType::u4, 64, 2),
      decoding(DType::e4m3, DType::u4, 128, 2),   decoding(DType::e4m3, DType::u4, 192, 2),
      decoding(DType::e4m3, DType::u4, 256, 2),
  };
};

}  // namespace gk::plan
