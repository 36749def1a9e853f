// An MoE layer: sort and scatter, the gated product, the second product, and the weighted sum.
//
// With S = tokens * top_k slots, E experts, and H and I rounded up to 16, the scratch bytes are
//   S * H * (2 for bf16 x, or else 4)    the sorted tokens, and later the experts' results
//   + S * I * size of a weight           the gated values
//   + 4 * S * (K blocks of H and of I)   the scales of both, for 8-bit experts
//   + 8 * S * I                          only if the gate is not fused into the first product;
//                                        half of that for experts without a gate
//   + 4 * S * I                          only if `down` has a scale for each element of a row, or
//                                        a custom gate's values become int8 or fp16
//   + at most 20 * S + 12 * E            positions and the sort
//   + 16 for each row tile               of each product: at most S / tile rows + E
// and a copy of any weights that the kernels cannot read in place.
#include <vector>

#include "core/error.h"
#include "device/copy.h"
#include "ops/gemm/dispatch.h"
#include "ops/gemm/problem.h"
#include "ops/moe/cuda/steps.h"
#include "ops/moe/cuda/widen.h"
#include "ops/moe/problem.h"
#include "ops/quantize/problem.h"

namespace gk::cuda {
namespace {

[[noreturn]] void refuse(const std::string& rule) {
  throw Error(Fault::unsupported, "moe on CUDA takes " + rule);
}

void require_at_most(int64_t count, int64_t limit, const char* what) {
  if (count <= limit) return;
  refuse("up to " + std::to_string(limit) + " " + what + ", not " + std::to_string(count));
}

void require_supported(const MoeProblem& problem) {
  if (problem.down.values.type == DType::f32) {
    refuse("no float32 gate_up and down; use bfloat16, float16 or FP8");
  }
  if (is_packed(problem.down.values.type) && problem.x.type == DType::f32) {
    refuse("no float32 x with packed experts; use bfloat16 or float16");
  }
  require_at_most(problem.down.values.batches, kMaxMoeExperts, "experts");
  require_at_most(problem.ids.cols, kMaxMoeTopK, "expert_ids per token");
  require_at_most(problem.ids.rows * problem.ids.cols, kMaxMoeSlots, "expert_ids");
}

// `rows` as the input of a product with `weights`: in their type, and in their blocks along K.
Operand input_for(const Operand& weights, Matrix rows, DType x_type, Call& call) {
  rows.type = is_packed(weights.values.type) ? x_type : weights.values.type;
  if (!is_quantized(rows.type)) return {rows, {}};
  const int shift = weights.scales.col_shift;
  const int64_t blocks = shift == kWholeAxis ? 1 : ceil_div(rows.cols, int64_t{1} << shift);
  const Matrix by_block = take_matrix(DType::f32, 1, blocks, rows.rows, call);
  const int64_t block_stride = shift == kWholeAxis ? 0 : by_block.row_stride;
  return {rows, {by_block.data, DType::f32, 0, shift, 0, 1, block_stride}};
}

GemmProblem by_expert(const Operand& input, const Operand& weights, const Matrix& bias,
                      const Matrix& out, const Packing& packing = {}) {
  const int64_t experts = weights.values.batches;
  GemmProblem problem;
  problem.a = input;
  problem.b = weights;
  problem.b_packing = packing;
  problem.bias = bias;
  problem.out = out;
  problem.groups.kind = Groups::Kind::offsets;
  problem.groups.indices = {nullptr, DType::i32, 1, 1, experts, 0, 0, 1};
  problem.groups.expected_rows = ceil_div(out.rows, experts);
  problem.groups.are_experts = true;
  return problem;
}

bool takes_one_launch(const GemmProblem& product, const Call& call) {
  return path_of(product, call) == Path::tensor_cores;
}

// Asked before any scratch memory is taken, so the inputs are stand-ins.
bool can_stream_experts(const MoeProblem& p, int64_t slots, const Call& call) {
  const auto can_stream = [&](const Operand& weights, const Packing& packing) {
    const Matrix input = {nullptr, p.x.type, 1, slots, weights.values.cols};
    return packing.in_fp8 ||
           takes_one_launch(by_expert({input, {}}, weights, {}, input, packing), call);
  };
  return can_stream(p.gate_up, p.gate_up_packing) && can_stream(p.down, p.down_packing);
}

// A gather slows the product a little, so it must save a copy that is large, and large beside it.
int64_t rows_worth_gathering(const MoeProblem& p) {
  constexpr int64_t kFewestBytes = 8 << 20, kMostColumns = 512;
  const int64_t repeated = p.x.rows * (p.ids.cols - 1);
  return repeated * p.x.cols >= kFewestBytes && p.down.values.cols <= kMostColumns ? repeated : 0;
}

// The one gated product that writes `inner`, if there is a kernel for it.
std::optional<Product> prepare_fused(const MoeProblem& p, const Operand& tokens,
                                     const Operand& inner, Call& call) {
  if (p.custom_gate || p.ungated) return std::nullopt;
  if (p.gate_up.values.present() && inner.values.type == DType::bf16) {
    GemmProblem both =
        by_expert(tokens, p.gate_up, p.gate_up_bias, inner.values, p.gate_up_packing);
    both.row_gate = RowGate::of(p.gating, p.gate_up.values, p.interleaved);
    if (can_gate_rows(both, call)) return prepare(both, std::nullopt, call);
  }
  if (!p.gate.values.present()) return std::nullopt;
  const GemmProblem fused = by_expert(tokens, p.gate, p.gate_bias, inner.values);
  GatedHalf half = {p.up, p.up_bias, p.gating, inner.scales, rows_worth_gathering(p)};
  if (half.out_scales.present()) half.out_scales.col_shift = GatedHalf::kBlockShift;
  // Transposed weights are read in place by plain products only, and an interleaved half does not
  // show that they are transposed.
  GemmProblem whole = fused;
  if (p.gate_up.values.present()) whole.b = p.gate_up;
  if (!can_fuse_gate(whole, inner.scales, call)) return std::nullopt;
  return prepare(fused, half, call);
}

struct Unfused {
  std::vector<GemmProblem> products;
  GateInputs results;  // absent if nothing is left for the gate to do
};

// Whether the epilogue of an ordinary product can write `inner`.
bool is_plain_activation(const MoeProblem& p, const Operand& inner) {
  const Gate& how = p.gating;
  return p.ungated && !p.custom_gate && inner.values.type == DType::bf16 && how.alpha == 1.0f &&
         how.gate_limit == Gate::kNoLimit && how.activated_limit == Gate::kNoLimit &&
         how.gate_cap == 0.0f;
}

// Plain products, usually into fp32. One over both halves is a launch less, and can read weights in
// place where neither half alone has a unit stride.
Unfused unfused_products(const MoeProblem& p, const Operand& tokens, const Operand& inner,
                         Call& call) {
  if (is_plain_activation(p, inner)) {
    GemmProblem only =
        by_expert(tokens, p.gate_up, p.gate_up_bias, inner.values, p.gate_up_packing);
    only.activation = p.gating.activation;
    return {{only}, {}};
  }
  const auto product = [&](const Operand& weights, const Matrix& bias) {
    const Matrix out = take_matrix(DType::f32, 1, tokens.values.rows, weights.values.rows, call);
    return by_expert(tokens, weights, bias, out, p.gate_up_packing);
  };
  if (!p.gate_up.values.present()) {
    const GemmProblem gate = product(p.gate, p.gate_bias), up = product(p.up, p.up_bias);
    return {{gate, up}, {gate.out, up.out}};
  }
  const GemmProblem both = product(p.gate_up, p.gate_up_bias);
  if (p.ungated) return {{both}, {both.out, both.out}};
  Matrix gate = both.out;
  gate.cols /= 2;
  gate.col_stride = p.interleaved ? 2 : 1;
  Matrix up = gate;
  const size_t distance = sizeof(float) * (p.interleaved ? 1 : gate.cols);
  up.data = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(gate.data) + distance);
  return {{both}, {gate, up}};
}

void run_gate(const MoeProblem& p, const GateInputs& inputs, const Operand& out, Call& call) {
  if (!inputs.gate.present()) return;
  if (!p.custom_gate) return apply_gate(p.gating, inputs, out, call);
  // The gates that Python compiles write no int8, and no scales for fp16.
  if (out.values.type == DType::i8 || out.values.type == DType::f16) {
    const Matrix wide = take_matrix(DType::f32, 1, out.values.rows, out.values.cols, call);
    run_gate(p, inputs, {wide, {}}, call);
    if (out.values.type == DType::f16) return narrow_to_fp16(wide, out, call);
    return quantize({wide, out}, call);
  }
  if (!call.dry_run) p.custom_gate->apply(inputs.gate, inputs.up, out, call.stream);
}

// The second product, between the gate that writes its input and the sum that reads its result.
struct SecondProduct {
  Operand inner;
  GemmProblem product;
  ExpertOutputs outputs;
};

SecondProduct second_product(const MoeProblem& p, const Matrix& results, Call& call) {
  const DType type = is_packed(p.down.values.type) ? p.x.type : p.down.values.type;
  const Matrix rows = take_matrix(type, 1, results.rows, p.down.values.cols, call);
  const Operand inner = input_for(p.down, rows, p.x.type, call);
  if (type != DType::f16 || rows.cols == 0)
    return {inner, by_expert(inner, p.down, p.down_bias, results, p.down_packing), {results}};
  // Products take no scales for fp16, so the sum applies them, and the bias after them.
  auto* scales = static_cast<float*>(call.take(rows.rows * sizeof(float)));
  return {{rows, {scales, DType::f32, 0, kWholeAxis, 0, 1, 0}},
          by_expert(inner, p.down, {}, results, p.down_packing),
          {results, scales, p.down_bias}};
}

// For layers with a product that our tensor-core kernels do not take. Each product goes through
// `gemm`, and lays out its own tiles.
void run_product_by_product(const MoeProblem& p, const Operand& tokens, const SecondProduct& down,
                            Call& call) {
  const SortedSlots sorted = sort_and_scatter(p, tokens, {}, call);
  const auto multiply = [&](GemmProblem product) {
    product.groups.indices.data = sorted.ends;
    gemm(product, call);
  };
  if (down.inner.values.cols > 0) {  // or else each expert gives its bias
    const Unfused first = unfused_products(p, tokens, down.inner, call);
    for (const GemmProblem& product : first.products) multiply(product);
    run_gate(p, first.results, down.inner, call);
  }
  multiply(down.product);
  sum_slots(p, down.outputs, sorted.positions, false, call);
}

// One token needs no kernel before its first product, if that can quantise it.
bool leave_unsorted(const MoeProblem& p, Product& first, Product& last, const Call& call) {
  const bool has_tile_for_each = p.ids.cols <= p.down.values.batches;
  if (p.x.rows > 1 || !has_tile_for_each || !std::holds_alternative<plan::Plan>(last.plan) ||
      !quantize_inside(first, {p.x, {}}, call))
    return false;
  for (Product* product : {&first, &last}) {
    product->schedule.lone_rows = lone_rows_of(p);
    product->schedule.table.claims = nullptr;  // nobody would zero it
  }
  return true;
}

// Fills the products' tables and the first ones' `tokens`, and returns the slots' positions.
const int32_t* sort_for(const MoeProblem& p, Operand tokens, std::vector<Product>& first,
                        const Product& last, Call& call) {
  std::vector<TileTable> tables = {last.schedule.table};
  for (const Product& product : first) tables.push_back(product.schedule.table);
  if (rows_worth_gathering(p) == 0 || !can_gather_tokens(first.front()))
    return sort_and_scatter(p, tokens, tables, call).positions;
  // A token's scales lie side by side, so that one line of L1 serves many stages.
  if (tokens.scales.col_shift != kWholeAxis) {
    tokens.scales.row_stride = ceil_div(p.x.cols, int64_t{1} << tokens.scales.col_shift);
    tokens.scales.col_stride = 1;
  }
  tokens.values.rows = p.x.rows;
  quantize({p.x, tokens}, call);
  const SortedSlots sorted = list_slots(p, tables, call);
  first.front().problem.a.scales = tokens.scales;
  first.front().token_sources = sorted.tokens;
  return sorted.positions;
}

}  // namespace

void moe(const MoeProblem& problem, Call& call) {
  const int64_t slots = problem.ids.rows * problem.ids.cols;
  if (slots == 0 || problem.down.values.batches == 0)
    return sum_slots(problem, {}, nullptr, false, call);
  require_supported(problem);
  const bool packed = is_packed(problem.down.values.type);
  if (packed && !can_stream_experts(problem, slots, call)) return moe(widened(problem, call), call);

  // The first products are done with the tokens before the last one writes its results.
  const Matrix results =
      take_matrix(expert_output_type(problem.x.type), 1, slots, problem.x.cols, call);
  const Operand& first_weights = problem.gate.values.present() ? problem.gate : problem.gate_up;
  const Operand tokens = input_for(first_weights, results, problem.x.type, call);
  const SecondProduct down = second_product(problem, results, call);
  const GemmProblem like_first =
      by_expert(tokens, first_weights, {}, results, problem.gate_up_packing);
  if (!takes_one_launch(down.product, call) || !takes_one_launch(like_first, call)) {
    return run_product_by_product(problem, tokens, down, call);
  }

  const std::optional<Product> fused = prepare_fused(problem, tokens, down.inner, call);
  const Unfused unfused = fused ? Unfused{} : unfused_products(problem, tokens, down.inner, call);
  std::vector<Product> first;
  if (fused) first.push_back(*fused);
  for (const GemmProblem& product : unfused.products) {
    first.push_back(prepare(product, std::nullopt, call));
  }
  Product last = prepare(down.product, std::nullopt, call);
  last.table_is_early = true;
  const int32_t* positions = nullptr;
  if (!fused || !leave_unsorted(problem, first.front(), last, call))
    positions = sort_for(problem, tokens, first, last, call);
  for (const Product& product : first) launch(product, call);
  run_gate(problem, unfused.results, down.inner, call);
  launch(last, call);
  sum_slots(problem, down.outputs, positions, true, call);
}

}  // namespace gk::cuda
