#pragma once

#include "ops/gemm/plan/instance.h"

namespace gk::plan {

// 16-bit floats, and integers.
struct OtherTypes {
  // clang-format off
  static constexpr Instance kInstances[] = {
    {.token_type = DType::bf16, .weight_type = DType::bf16, .scaling = Scaling::none,
     .swapped = true, .width = 32, .blocks_per_sm = 2},
    {.token_type = DType::bf16, .weight_type = DType::bf16, .scaling = Scaling::none,
     .parts = 2, .width = 128},
    {.token_type = DType::bf16, .weight_type = DType::bf16, .scaling = Scaling::none,
     .swapped = true, .gated = true, .parts = 2, .width = 32},
    {.token_type = DType::bf16, .weight_type = DType::bf16, .scaling = Scaling::none,
     .gated = true, .parts = 2, .width = 128},
    {.token_type = DType::f16, .weight_type = DType::f16, .scaling = Scaling::none,
     .swapped = true, .width = 32, .blocks_per_sm = 2},
    {.token_type = DType::f16, .weight_type = DType::f16, .scaling = Scaling::none,
     .parts = 2, .width = 128},

    {.token_type = DType::bf16, .weight_type = DType::bf16, .scaling = Scaling::none,
     .swapped = true, .transposed = true, .width = 32, .blocks_per_sm = 2},
    {.token_type = DType::bf16, .weight_type = DType::bf16, .scaling = Scaling::none,
     .transposed = true, .parts = 2, .width = 128},
    {.token_type = DType::f16, .weight_type = DType::f16, .scaling = Scaling::none,
     .swapped = true, .transposed = true, .width = 32, .blocks_per_sm = 2},
    {.token_type = DType::f16, .weight_type = DType::f16, .scaling = Scaling::none,
     .transposed = true, .parts = 2, .width = 128},

    {.token_type = DType::i8, .weight_type = DType::i8, .scaling = Scaling::none,
     .warpgroups = 1, .width = 32, .blocks_per_sm = 2},
    {.token_type = DType::i8, .weight_type = DType::i8, .scaling = Scaling::none,
     .parts = 2, .width = 128},
    {.token_type = DType::u8, .weight_type = DType::u8, .scaling = Scaling::none,
     .parts = 2, .width = 128},
    {.token_type = DType::u8, .weight_type = DType::i8, .scaling = Scaling::none,
     .parts = 2, .width = 128},
    {.token_type = DType::i8, .weight_type = DType::u8, .scaling = Scaling::none,
     .parts = 2, .width = 128},
    {.token_type = DType::i8, .weight_type = DType::i8, .scaling = Scaling::fine, .width = 128},
  };
  // clang-format on
};

}  // namespace gk::plan
