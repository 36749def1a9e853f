// The values that a product of 4-bit weights multiplies in FP8; see fp8_blocks.h.
#pragma once

#include "core/rows.h"

namespace gk::cpu {

float fp8_scale_of_row(const Matrix& tokens, int64_t batch, int64_t row);
void round_tokens_to_fp8(float scale, int64_t count, float* values);

// Leaves out the global scale.
void load_weights_in_fp8(const Operand& weights, const Packing& packing, const Run& run,
                         float* values);

}  // namespace gk::cpu
