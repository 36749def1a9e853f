// An MoE layer: sort and scatter, the gated product, the second product, and the weighted sum.
//
// With S = tokens * top_k slots, E experts, and H and I rounded up to 16, the scratch bytes are
//   S * H * size of x                    the sorted tokens, and later the experts' results
//   + S * I * size of a weight           the gated values
//   + 4 * S * (K blocks of H and of I)   the scales of both, for FP8 experts
//   + 8 * S * I                          only if the gate is not fused into the first product
//   + at most 16 * S + 12 * E            positions and the sort
//   + 16 for each row tile               of each product: at most S / tile rows + E
// and a copy of any weights whose layout the copy engine cannot read.
#include <vector>

#include "core/error.h"
#include "cuda/backend.h"
#include "cuda/copy.h"
#include "cuda/product.h"
#include "moe/steps.h"

namespace gk::cuda {
namespace {

constexpr int kFusedShift = 7;  // the gated product quantises in blocks of 128

[[noreturn]] void refuse(const std::string& rule) {
  throw Error(Fault::unsupported, "moe on CUDA takes " + rule);
}

void require_at_most(int64_t count, int64_t limit, const char* what) {
  if (count <= limit) return;
  refuse("up to " + std::to_string(limit) + " " + what + ", not " + std::to_string(count));
}

void require_supported(const MoeProblem& problem) {
  if (problem.gate.values.type == DType::f32) {
    refuse("no float32 gate_up and down; use bfloat16, float16 or FP8");
  }
  if (problem.gate.scales.col_shift == 0 || problem.down.scales.col_shift == 0) {
    refuse("gate_up and down with scales that cover at least 32 elements of a row");
  }
  require_at_most(problem.down.values.batches, kMaxMoeExperts, "experts");
  require_at_most(problem.ids.cols, kMaxMoeTopK, "expert_ids per token");
  require_at_most(problem.ids.rows * problem.ids.cols, kMaxMoeSlots, "expert_ids");
}

// `rows` as the input of a product with `weights`: in their type, and in their blocks along K.
Operand input_for(const Operand& weights, Matrix rows, Call& call) {
  rows.type = weights.values.type;
  if (!is_fp8(rows.type)) return {rows, {}};
  const int shift = weights.scales.col_shift;
  const int64_t blocks = shift == kWholeAxis ? 1 : ceil_div(rows.cols, int64_t{1} << shift);
  const Matrix by_block = take_matrix(DType::f32, 1, blocks, rows.rows, call);
  const int64_t block_stride = shift == kWholeAxis ? 0 : by_block.row_stride;
  return {rows, {by_block.data, DType::f32, 0, shift, 0, 1, block_stride}};
}

GemmProblem by_expert(const Operand& input, const Operand& weights, const Matrix& bias,
                      const Matrix& out) {
  const int64_t experts = weights.values.batches;
  GemmProblem problem;
  problem.a = input;
  problem.b = weights;
  problem.bias = bias;
  problem.out = out;
  problem.groups.kind = Groups::Kind::offsets;
  problem.groups.indices = {nullptr, DType::i32, 1, 1, experts, 0, 0, 1};
  problem.groups.expected_rows = ceil_div(out.rows, experts);
  return problem;
}

bool has_fused_blocks(const Operand& inner) {
  const int shift = inner.scales.col_shift;
  return !is_fp8(inner.values.type) || shift == kFusedShift ||
         inner.values.cols <= 1 << smaller(shift, kFusedShift);
}

// One gated product that writes `inner`, or else the gate's and the up product, into fp32.
std::vector<Product> prepare_first_products(const MoeProblem& p, const Operand& tokens,
                                            const Operand& inner, Call& call) {
  const GemmProblem fused = by_expert(tokens, p.gate, p.gate_bias, inner.values);
  GatedHalf half = {p.up, p.up_bias, p.gating, inner.scales};
  if (half.out_scales.present()) half.out_scales.col_shift = kFusedShift;
  if (has_fused_blocks(inner) && can_fuse_gate(fused, half)) return {prepare(fused, half, call)};

  const auto prepare_half = [&](const Operand& weights, const Matrix& bias) {
    const Matrix out = take_matrix(DType::f32, 1, inner.values.rows, inner.values.cols, call);
    return prepare(by_expert(tokens, weights, bias, out), std::nullopt, call);
  };
  return {prepare_half(p.gate, p.gate_bias), prepare_half(p.up, p.up_bias)};
}

}  // namespace

void moe(const MoeProblem& problem, Call& call) {
  const int64_t slots = problem.ids.rows * problem.ids.cols, inner_size = problem.down.values.cols;
  if (slots == 0 || problem.down.values.batches == 0)
    return sum_slots(problem, {}, nullptr, false, call);
  require_supported(problem);

  // The first products are done with the tokens before the last one writes its results.
  const Matrix results = take_matrix(problem.x.type, 1, slots, problem.x.cols, call);
  const Operand tokens = input_for(problem.gate, results, call);
  const Operand inner = input_for(
      problem.down, take_matrix(problem.down.values.type, 1, slots, inner_size, call), call);
  GemmProblem down = by_expert(inner, problem.down, problem.down_bias, results);
  if (inner_size == 0) {  // each expert gives its bias
    const SortedSlots sorted = sort_and_scatter(problem, tokens, {}, call);
    down.groups.indices.data = sorted.ends;
    gemm(down, call);
    return sum_slots(problem, results, sorted.positions, false, call);
  }

  const std::vector<Product> first = prepare_first_products(problem, tokens, inner, call);
  Product last = prepare(down, std::nullopt, call);
  last.table_is_early = true;
  std::vector<TileTable> tables = {last.table};
  for (const Product& product : first) tables.push_back(product.table);

  const SortedSlots sorted = sort_and_scatter(problem, tokens, tables, call);
  for (const Product& product : first) launch(product, call);
  if (!first[0].gated) {
    apply_gate(problem.gating, first[0].problem.out, first[1].problem.out, inner, call);
  }
  launch(last, call);
  sum_slots(problem, results, sorted.positions, true, call);
}

}  // namespace gk::cuda
