// Validated work for the fused quantisers. Each fills `out` as a QuantizeProblem does, in blocks
// that are one row high and at least 32 columns wide. No size is 0.
#pragma once

#include "core/problem.h"

namespace gk {

// Quantises (v - mean(v)) / sqrt(variance(v) + eps) * weight + bias for each row v, which is x, or
// x + residual as `sum` stores it.
struct NormProblem {
  Matrix x;
  Matrix residual, sum;  // both or neither, of x's type; `sum` may be `x` or `residual`
  Matrix weight, bias;   // [1, 1, K], optional
  Operand out;
  float eps = 0.0f;
  bool centered = false;  // without it the mean is taken as 0, which makes an RMS norm
  bool power_of_two = false;
};

// Quantises gated(gate, up). Both have one type.
struct GatedProblem {
  Matrix gate, up;
  Operand out;
  Gate gating;
  bool power_of_two = false;
};

}  // namespace gk
