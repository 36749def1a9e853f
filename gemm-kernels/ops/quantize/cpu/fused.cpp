// The fused quantisers. Each row is worked out in fp32 scratch memory, and then stored.
#include <cmath>

#include "core/activation.h"
#include "core/rows.h"
#include "ops/quantize/problem.h"

namespace gk::cpu {
namespace {

// `fill(run, values, spare)` gets a whole row, and two buffers of its length.
template <class Fill>
void quantize_rows(const Operand& out, bool power_of_two, Call& call, Fill fill) {
  const int64_t cols = out.values.cols;
  auto* values = static_cast<float*>(call.take(2 * cols * sizeof(float)));
  if (call.dry_run) return;
  const Matrix computed = {values, DType::f32, 1, 1, cols, 0, cols, 1};
  for (int64_t batch = 0; batch < out.values.batches; ++batch) {
    for (int64_t row = 0; row < out.values.rows; ++row) {
      fill(Run{batch, row, 0, cols}, values, values + cols);
      if (!out.scales.present()) {
        store(out.values, {batch, row, 0, cols}, values);
        continue;
      }
      Operand own = out;
      own.values.data = static_cast<uint8_t*>(out.values.data) + out.values.offset(batch, row, 0);
      own.scales.data = static_cast<float*>(out.scales.data) + out.scales.offset(batch, row, 0);
      quantize({computed, own, power_of_two}, call);
    }
  }
}

void standardize(float* values, int64_t count, const NormProblem& problem) {
  double sum = 0.0, squares = 0.0;
  for (int64_t i = 0; problem.centered && i < count; ++i) sum += values[i];
  const double mean = sum / count;
  for (int64_t i = 0; i < count; ++i) squares += (values[i] - mean) * (values[i] - mean);
  const double factor = 1.0 / std::sqrt(squares / count + problem.eps);
  for (int64_t i = 0; i < count; ++i) values[i] = (values[i] - mean) * factor;
}

}  // namespace

void quantize_norm(const NormProblem& p, Call& call) {
  quantize_rows(p.out, p.power_of_two, call, [&](const Run& run, float* values, float* terms) {
    load(p.x, run, values);
    if (p.residual.present()) {
      load(p.residual, run, terms);
      for (int64_t i = 0; i < run.count; ++i) values[i] += terms[i];
      store(p.sum, run, values);
      load(p.sum, run, values);
    }
    standardize(values, run.count, p);
    if (p.weight.present()) {
      load(p.weight, {0, 0, 0, run.count}, terms);
      for (int64_t i = 0; i < run.count; ++i) values[i] *= terms[i] + p.weight_offset;
    }
    if (p.bias.present()) {
      load(p.bias, {0, 0, 0, run.count}, terms);
      for (int64_t i = 0; i < run.count; ++i) values[i] += terms[i];
    }
  });
}

void quantize_gated(const GatedProblem& p, Call& call) {
  quantize_rows(p.out, p.power_of_two, call, [&](const Run& run, float* values, float* ups) {
    load(p.gate, run, values);
    load(p.up, run, ups);
    for (int64_t i = 0; i < run.count; ++i) values[i] = gated(p.gating, values[i], ups[i]);
  });
}

}  // namespace gk::cpu
