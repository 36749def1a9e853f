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

std::optional<Product> as_one_launch(const LinearProblem& p, Call& call) {
  if (path_of(p.product, call) != Path::tensor_cores) return std::nullopt;
  if (!p.gating) return prepare(p.product, std::nullopt, call);
  // The bits of a gate in a pass of its own, as many rows get it, may differ.
  if (p.x.rows > kMostRowsToGateUnrounded || call.options.batch_invariant) return std::nullopt;
  if (!can_fuse_gate(p.product, {}, call) || !has_whole_pieces(p.product.out, 8))
    return std::nullopt;
  GemmProblem gate = p.product;
  gate.b = half_of_rows(p.product.b, 0);
  gate.bias = half_of_columns(p.product.bias, 0);
  const GatedHalf up = {
      half_of_rows(p.product.b, 1), half_of_columns(p.product.bias, 1), *p.gating, {}};
  return prepare(gate, up, call);
}

}  // namespace

void linear(const LinearProblem& problem, Call& call) {
  std::optional<Product> product = as_one_launch(problem, call);
  const bool is_inside = product && !problem.fixed_scale.present() &&
                         quantize_inside(*product, {problem.x, problem.norm}, call);
  if (!is_inside) prepare_input(problem, call);
  product ? launch(*product, call) : multiply_then_gate(problem, call);
}

}  // namespace gk::cuda
