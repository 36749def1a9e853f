#include <cmath>

#include "core/rows.h"
#include "ops/quantize/problem.h"

namespace gk::cpu {
namespace {

void quantize_block(const QuantizeProblem& problem, int64_t batch, int64_t row, int64_t col) {
  const Matrix& x = problem.x;
  const Scales& scales = problem.out.scales;
  const int64_t end_row = smaller(x.rows, row + (int64_t{1} << scales.row_shift));
  const int64_t end_col = smaller(x.cols, col + (int64_t{1} << scales.col_shift));
  float values[kLongestRun];

  const bool is_fixed = problem.fixed_scale.present();
  const bool has_nan = is_fp8(problem.out.values.type);
  float scale = is_fixed ? load_scale(problem.fixed_scale, 0, 0, 0) : 0.0f;
  if (!is_fixed || !has_nan) {
    uint32_t amax = 0;
    for_each_run(batch, row, end_row, col, end_col, [&](const Run& run) {
      load(x, run, values);
      for (int64_t i = 0; i < run.count; ++i) amax = larger(amax, magnitude_bits(values[i]));
    });
    scale = is_fixed ? fixed_scale_for(amax, scale)
                     : scale_for(amax, problem.out.values.type, problem.amax_floor,
                                 problem.power_of_two);
    static_cast<float*>(scales.data)[scales.offset(batch, row, col)] = scale;
  }
  const float inverse = 1.0f / scale;
  for_each_run(batch, row, end_row, col, end_col, [&](const Run& run) {
    load(x, run, values);
    for (int64_t i = 0; i < run.count; ++i)
      values[i] = std::isinf(values[i]) ? NAN : values[i] * inverse;
    store(problem.out.values, run, values);
  });
}

}  // namespace

void quantize(const QuantizeProblem& problem, Call& call) {
  if (call.dry_run) return;
  const Matrix& x = problem.x;
  const int64_t block_rows = int64_t{1} << problem.out.scales.row_shift;
  const int64_t block_cols = int64_t{1} << problem.out.scales.col_shift;
  for (int64_t batch = 0; batch < x.batches; ++batch) {
    for (int64_t row = 0; row < x.rows; row += block_rows) {
      for (int64_t col = 0; col < x.cols; col += block_cols)
        quantize_block(problem, batch, row, col);
    }
  }
}

void dequantize(const DequantizeProblem& problem, Call& call) {
  if (call.dry_run) return;
  const Matrix& out = problem.out;
  float values[kLongestRun];
  for (int64_t batch = 0; batch < out.batches; ++batch) {
    for_each_run(batch, 0, out.rows, 0, out.cols, [&](const Run& run) {
      load(problem.x, problem.packing, run, values);
      apply_global_scale(problem.packing, run, values);
      store(out, run, values);
    });
  }
}

}  // namespace gk::cpu
