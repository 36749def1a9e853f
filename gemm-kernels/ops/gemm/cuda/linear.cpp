// With few rows every launch counts, so the product takes in the steps around it where it can.
#include "ops/gemm/linear.h"

#include "device/layout.h"
#include "ops/gemm/dispatch.h"

namespace gk::cuda {
namespace {

Operand half_of_rows(Operand weights, int which) {
  weights.values = transposed(half_of_columns(transposed(weights.values), which));
  weights.scales.first_row = which * weights.values.rows;
  return weights;
}

std::optional<Product> with_gate_inside(const LinearProblem& p, Call& call) {
  if (!p.gating || path_of(p.product, call) != Path::tensor_cores) return std::nullopt;
  // With `batch_invariant`, the number of rows must not decide who applies the gate.
  const bool is_packed_product = is_packed(p.product.b.values.type);
  const bool has_few_rows = p.x.rows <= kMostRowsToGateUnrounded && !call.options.batch_invariant;
  GemmProblem whole = p.product;
  whole.row_gate = RowGate::of(*p.gating, whole.b.values, false);
  if ((is_packed_product || has_few_rows) && can_gate_rows(whole, call))
    return prepare(whole, std::nullopt, call);
  if (!has_few_rows) return std::nullopt;
  if (!can_fuse_gate(p.product, {}, call) || !has_whole_pieces(p.product.out, 8))
    return std::nullopt;
  GemmProblem gate = p.product;
  gate.b = half_of_rows(p.product.b, 0);
  gate.bias = half_of_columns(p.product.bias, 0);
  const GatedHalf up = {
      half_of_rows(p.product.b, 1), half_of_columns(p.product.bias, 1), *p.gating, {}};
  const Product product = prepare(gate, up, call);
  // Its wide tiles may leave SMs idle, which costs large weights more than the pass does.
  const int blocks = std::get<plan::Plan>(product.plan).blocks(),
            sms = device_facts(call.device).sms;
  const Matrix& weights = p.product.b.values;
  const bool is_small = weights.rows * weights.cols * size_of(weights.type) <= 8 << 20;
  if (!is_small && 10 * blocks < 9 * round_up(blocks, sms)) return std::nullopt;
  return product;
}

}  // namespace

void linear(const LinearProblem& problem, Call& call) {
  std::optional<Product> product = with_gate_inside(problem, call);
  const bool gates_after = problem.gating && !product;
  const GemmProblem sums = gates_after ? before_gate(problem, call) : problem.product;
  if (!product && path_of(sums, call) == Path::tensor_cores)
    product = prepare(sums, std::nullopt, call);
  const bool is_inside = product && !problem.fixed_scale.present() &&
                         quantize_inside(*product, {problem.x, problem.norm}, call);
  if (!is_inside) prepare_input(problem, call);
  product ? launch(*product, call) : gemm(sums, call);
  if (gates_after) apply_gate(problem, sums.out, call);
}

}  // namespace gk::cuda
