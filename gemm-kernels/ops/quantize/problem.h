// The checked calls of the quantisers.
#pragma once

#include "core/activation.h"
#include "core/call.h"
#include "core/matrix.h"
#include "core/scaling.h"

namespace gk {

// Fills `out.values` and, in fp32, `out.scales`, whose shifts give the block.
struct QuantizeProblem {
  Matrix x;
  Operand out;
  bool power_of_two = false;
  float amax_floor = kAmaxFloor;
  // One element, of any scale type, to use for all of x. FP8 data then has NaN where x is not
  // finite, and no scales are written. int8 has no NaN, so each row gets this scale, or NaN.
  Scales fixed_scale = {};
};

// Quantises x.T, and x too if `out` is present. Each group of x's rows is padded with zeros to
// whole blocks, and the rows after the last offset, or all of them, are one more group.
struct TransposeProblem {
  static constexpr int kShift = 7, kBlock = 1 << kShift;

  Matrix x;            // [B, R, C]
  Operand transposed;  // [B, C, P], in blocks of 1 x 128 or 128 x 128, with fp32 scales
  Operand out;         // [B, R, C], in blocks of 1 x 128
  Matrix offsets;      // [1, 1, G], as for Groups::Kind::offsets; B is then 1
  Matrix block_ends;   // [1, 1, G], i32: written as the indices of Groups::Kind::along_k
};

struct DequantizeProblem {
  Operand x;
  Matrix out;
  Packing packing = {};
};

// The fused quantisers fill `out` as a QuantizeProblem does, in blocks that are one row high and at
// least 32 columns wide; or, if it has no scales, with plain floats. No size is 0.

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
  float weight_offset = 0.0f;  // added to each weight
};

// Quantises gated(gate, up). Both have one type.
struct GatedProblem {
  Matrix gate, up;
  Operand out;
  Gate gating;
  bool power_of_two = false;
};

namespace cpu {
void quantize(const QuantizeProblem& problem, Call& call);
void quantize_transposed(const TransposeProblem& problem, Call& call);
void quantize_norm(const NormProblem& problem, Call& call);
void quantize_gated(const GatedProblem& problem, Call& call);
void dequantize(const DequantizeProblem& problem, Call& call);
}  // namespace cpu

namespace cuda {
void quantize(const QuantizeProblem& problem, Call& call);
void quantize_transposed(const TransposeProblem& problem, Call& call);
void quantize_norm(const NormProblem& problem, Call& call);
void quantize_gated(const GatedProblem& problem, Call& call);
void dequantize(const DequantizeProblem& problem, Call& call);
}  // namespace cuda

}  // namespace gk
