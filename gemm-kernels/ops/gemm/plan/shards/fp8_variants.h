#pragma once

#include "ops/gemm/plan/instance.h"

namespace gk::plan {

// FP8 with finer scales, with e5m2, or with a gate.
struct Fp8Variants {
  // clang-format off
  static constexpr Instance kInstances[] = {
    {.scaling = Scaling::rows, .width = 128},
    {.scaling = Scaling::rows, .width = 160},
    {.token_type = DType::e4m3, .weight_type = DType::e4m3, .scaling = Scaling::fine, .width = 128},
    {.token_type = DType::e4m3, .weight_type = DType::e5m2, .scaling = Scaling::fine, .width = 128},
    {.token_type = DType::e5m2, .weight_type = DType::e4m3, .scaling = Scaling::fine, .width = 128},
    {.token_type = DType::e5m2, .weight_type = DType::e5m2, .scaling = Scaling::fine, .width = 128},

    {.scaling = Scaling::rows, .swapped = true, .gated = true,
     .parts = 2, .width = 16, .in_flight = 2, .blocks_per_sm = 2},
    {.scaling = Scaling::rows, .swapped = true, .gated = true,
     .parts = 2, .width = 32, .in_flight = 2},
    {.scaling = Scaling::rows, .swapped = true, .gated = true,
     .parts = 2, .width = 64, .in_flight = 2, .unroll = 2},
    {.gated = true, .parts = 2, .width = 128, .unroll = 4},
    {.scaling = Scaling::runs, .gated = true, .parts = 2, .width = 128, .unroll = 4},
  };
  // clang-format on
};

}  // namespace gk::plan
