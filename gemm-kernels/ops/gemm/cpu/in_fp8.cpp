#include "ops/gemm/cpu/in_fp8.h"

#include "ops/gemm/fp8_blocks.h"

namespace gk::cpu {
namespace {

float factor_of_block(const Operand& weights, int64_t batch, int64_t row, int64_t block) {
  const Scales& scales = weights.scales;
  const int64_t first = block * kFp8Block, end = smaller(first + kFp8Block, weights.values.cols);
  if (!scales.present()) return 1.0f;
  if (has_one_scale_in_block(scales.col_shift)) return load_scale(scales, batch, row, first);
  uint32_t amax = 0;
  for (int64_t col = first; col < end; col += 1 << scales.col_shift)
    amax = larger(amax, magnitude_bits(load_scale(scales, batch, row, col)));
  return block_factor(amax);
}

}  // namespace

float fp8_scale_of_row(const Matrix& tokens, int64_t batch, int64_t row) {
  uint32_t amax = 0;
  for_each_run(batch, row, row + 1, 0, tokens.cols, [&](const Run& run) {
    float values[kLongestRun];
    load(tokens, run, values);
    for (int64_t i = 0; i < run.count; ++i) amax = larger(amax, magnitude_bits(values[i]));
  });
  return scale_for(amax, DType::e4m3);
}

void round_tokens_to_fp8(float scale, int64_t count, float* values) {
  const float inverse = 1.0f / scale;
  for (int64_t i = 0; i < count; ++i) values[i] *= inverse;
  round_to(DType::e4m3, count, values);
  for (int64_t i = 0; i < count; ++i) values[i] *= scale;
}

void load_weights_in_fp8(const Operand& weights, const Packing& packing, const Run& run,
                         float* values) {
  int64_t block = -1;
  float factor = 0.0f;
  for (int64_t i = 0; i < run.count; ++i) {
    const int64_t col = stored_column(packing.order, run.batch, run.col + i);
    if (block != col / kFp8Block) {
      block = col / kFp8Block;
      factor = factor_of_block(weights, run.batch, run.row, block);
    }
    float& value = values[i];
    load(weights.values, {run.batch, run.row, col, 1}, &value);
    value -= zero_point_at(packing.zero_points, run.batch, run.row, col);
    if (!has_one_scale_in_block(weights.scales.col_shift))
      value *= over_factor(load_scale(weights.scales, run.batch, run.row, col), factor);
    round_to(DType::e4m3, 1, &value);
    value *= factor;
  }
}

}  // namespace gk::cpu
