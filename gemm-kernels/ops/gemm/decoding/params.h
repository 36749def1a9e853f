// What the kernels for many rows need to decode packed weights.
#pragma once

#include "ops/gemm/cuda/scale_rows.h"
#include "ops/gemm/plan/decoding.h"
#include "ops/gemm/problem.h"

namespace gk::decoding {

// Some decoders give weights that are this much too small, which the epilogue makes good.
inline constexpr float kWholeShortfall = 0x1p6f, kNvfp4Shortfall = 0x1p8f;

struct Params {
  plan::Decoding way;
  DType codes, scale_type;
  int32_t scale_bytes;
  int32_t group_cols;  // that share their terms, up to 128
  int32_t last_row, last_col;
  int32_t zero;  // which the compiler cannot know
  float shortfall;
  // Make a scale's bits those of an fp32 or an f16; see `scale_of`.
  uint32_t scale_factor, least_scale, nan_scale;
  cuda::ScaleRows scales, zero_points;
  float levels[16];
};

Params params_of(const GemmProblem& problem, bool is_transposed);

}  // namespace gk::decoding
