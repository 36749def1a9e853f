// A linear layer with what comes before and after its product, and those steps as separate passes.
#pragma once

#include <optional>

#include "ops/gemm/problem.h"
#include "ops/quantize/problem.h"

namespace gk {

inline constexpr int64_t kMostRowsToGateUnrounded = 64;

struct LinearProblem {
  Matrix x;
  InputNorm norm;      // an RMS norm of x
  Scales fixed_scale;  // as in a QuantizeProblem
  // Its `a` is x, or else scratch memory for x once that is normed or quantised. With a gate, `b`
  // and `bias` hold the gate's rows and then the up projection's, twice as many as `out` has
  // columns.
  GemmProblem product;
  std::optional<Gate> gating;
};

inline Matrix take_rows(DType type, int64_t rows, int64_t cols, Call& call) {
  const int64_t pitch = round_up<int64_t>(cols, 16);  // which needs no further copy on any back end
  return {call.take(rows * pitch * size_of(type)), type, 1, rows, cols, 0, pitch, 1};
}

// Fills the product's `a`.
inline void prepare_input(const LinearProblem& p, Call& call) {
  const Operand& input = p.product.a;
  if (p.x.cols == 0) return;
  const bool quantizes = is_quantized(input.values.type);
  Matrix rows = p.x;
  if (p.norm.weight.present()) {
    const bool is_one_pass = !quantizes || (is_fp8(input.values.type) && !p.fixed_scale.present() &&
                                            input.scales.col_shift >= 5);
    if (!is_one_pass) rows = take_rows(p.x.type, p.x.rows, p.x.cols, call);
    NormProblem norm;
    norm.x = p.x;
    norm.weight = p.norm.weight;
    norm.out = is_one_pass ? input : Operand{rows, {}};
    norm.eps = p.norm.eps;
    norm.weight_offset = p.norm.weight_offset;
    GK_BACKEND(call, quantize_norm)(norm, call);
    if (is_one_pass) return;
  }
  if (quantizes)
    GK_BACKEND(call, quantize)({.x = rows, .out = input, .fixed_scale = p.fixed_scale}, call);
}

inline Matrix half_of_columns(Matrix matrix, int which) {
  if (!matrix.present()) return matrix;
  matrix.cols /= 2;
  const int64_t bytes = which * matrix.cols * matrix.col_stride * size_of(matrix.type);
  matrix.data = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(matrix.data) + bytes);
  return matrix;
}

// The product of a gated layer, where the gate is a pass of its own.
inline GemmProblem before_gate(const LinearProblem& p, Call& call) {
  GemmProblem both = p.product;
  // With many rows, sums in fp32 would double the pass's traffic.
  const bool is_wide = p.x.rows <= kMostRowsToGateUnrounded || call.options.batch_invariant;
  both.out = take_rows(is_wide ? DType::f32 : p.x.type, p.x.rows, both.b.values.rows, call);
  return both;
}

inline void apply_gate(const LinearProblem& p, const Matrix& sums, Call& call) {
  GK_BACKEND(call, quantize_gated)(
      {half_of_columns(sums, 0), half_of_columns(sums, 1), {p.product.out, {}}, *p.gating}, call);
}

// Each step is a pass of its own, around `multiply(product)`.
template <class Multiply>
void linear_in_passes(const LinearProblem& p, Call& call, Multiply multiply) {
  prepare_input(p, call);
  const GemmProblem product = p.gating ? before_gate(p, call) : p.product;
  multiply(product);
  if (p.gating) apply_gate(p, product.out, call);
}

namespace cpu {
inline void linear(const LinearProblem& problem, Call& call) {
  linear_in_passes(problem, call, [&](const GemmProblem& product) { gemm(product, call); });
}
}  // namespace cpu

namespace cuda {
void linear(const LinearProblem& problem, Call& call);
}  // namespace cuda

}  // namespace gk
