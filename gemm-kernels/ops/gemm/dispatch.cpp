#include "ops/gemm/dispatch.h"

#include <string_view>

#include "core/error.h"
#include "device/facts.h"
#include "device/layout.h"
#include "ops/gemm/cublaslt/gemm.h"
#include "ops/gemm/cuda/epilogue.h"
#include "ops/gemm/cuda/groups.h"
#include "ops/gemm/cuda/passes.h"
#include "ops/gemm/cuda/request.h"
#include "ops/gemm/cuda/scalar_gemm.h"
#include "ops/gemm/cuda/widen.h"
#include "ops/gemm/integers.h"
#include "ops/gemm/plan/catalog.h"
#include "ops/gemm/plan/decoding.h"

namespace gk::cuda {
namespace {

constexpr int64_t kMostRowsWithoutCopy = 128;
constexpr int64_t kMostWeightsToStartSooner = 64 << 20;

bool is_grouped(const GemmProblem& problem) { return problem.groups.kind != Groups::Kind::none; }

bool has_nothing_to_sum(const GemmProblem& problem) {
  return problem.a.values.cols == 0 ||
         (has_row_groups(problem.groups) && problem.b.values.batches == 0);
}

bool forces_portable(const Options& options) {
  return options.forced_plan &&
         std::string_view(options.forced_plan).starts_with(plan::kPortablePrefix);
}

// Whether packed weights' codes run along N, as in the gradient of a layer's input.
bool has_transposed_codes(const GemmProblem& problem) {
  const Matrix& b = problem.b.values;
  return !has_rows_of_bytes(b) && has_rows_of_bytes(transposed(b));
}

// Whether kernels decode these packed weights in their main loops.
bool has_decodable_weights(const GemmProblem& problem, const Options& options) {
  const auto& [codes, scales] = problem.b;
  if (!is_packed_weight(codes.type) || size_of(problem.a.values.type) != 2) return false;
  const bool lie_well = has_transposed_codes(problem)
                            ? scales.row_shift >= 4 && !problem.b_packing.order.present()
                            : scales.col_shift >= 4 && has_rows_of_bytes(codes);
  const plan::Request request = request_for(problem, std::nullopt, false, options);
  return lie_well && !request.long_strides && !request.k_groups;
}

bool is_better_streamed(const GemmProblem& problem, const Options& options) {
  const plan::Request request =
      request_for(problem, std::nullopt, has_transposed_codes(problem), options);
  return plan::has_too_few_rows_to_decode(request) && plan::streams_packed(request);
}

// Tensor cores add 32 products before a scale can be applied, and no kernel takes blocks of 16
// rows. Of integers, only int8 has a kernel for scales that change along K.
bool needs_scalar_gemm(const GemmProblem& problem) {
  const Operand &a = problem.a, &b = problem.b;
  const auto are_too_fine = [](const Scales& s) {
    return s.present() && (s.col_shift < 5 || s.row_shift == 4);
  };
  const bool is_unsigned = a.values.type == DType::u8 || b.values.type == DType::u8;
  return are_too_fine(a.scales) || are_too_fine(b.scales) ||
         (is_unsigned && !sums_in_integers(problem));
}

bool may_overflow_int32(const GemmProblem& problem) {
  const Matrix &a = problem.a.values, &b = problem.b.values;
  return sums_in_integers(problem) && !problem.counts_bits &&
         a.cols > longest_int32_sum(a.type, b.type);
}

// Our kernels read no integer terms, and write int32 sums only as they are. Groups have no terms.
bool needs_second_pass(const GemmProblem& p) {
  if (p.out.type == DType::i32) {
    return p.bias.present() || p.c.present() || p.alpha64 != 1.0 ||
           p.activation != Activation::none;
  }
  return p.bias.type == DType::i32 || p.c.type == DType::i32 || is_integer(p.c.type);
}

// Such a product is one read of its weights, which our kernel starts sooner.
bool has_few_rows(const GemmProblem& problem, const Call& call) {
  const Matrix &a = problem.a.values, &b = problem.b.values;
  if (b.batches == 1) {
    return a.rows <= 32 && b.rows * b.cols <= kMostWeightsToStartSooner && is_loadable(a) &&
           is_loadable(b) && device_facts(call.device).runs_hopper_kernels;
  }
  return a.rows <= 128 && is_loadable(a) && (is_loadable(b) || is_loadable(transposed(b)));
}

// cuBLASLt would leave that to the memory system, which adds a product that is already rounded.
bool adds_in_place(const GemmProblem& problem) {
  return problem.c.present() && problem.c.data == problem.out.data && problem.beta == 1.0f;
}

bool takes_cublaslt(const GemmProblem& problem, const Call& call) {
  const Options& options = call.options;
  if (problem.a.values.type == DType::f32) return true;  // no fast kernel of ours multiplies it
  if (size_of(problem.a.values.type) == 1 || is_grouped(problem) || options.batch_invariant)
    return false;
  if (problem.b.scales.present()) return false;  // the global scales of decoded weights
  if (options.forced_plan) return std::string_view(options.forced_plan) == cublaslt::kPlanName;
  if (has_few_rows(problem, call) || adds_in_place(problem)) return false;
  return cublaslt::fuses_epilogue(problem);  // ours fuses any, which beats a second pass
}

// Only float32 can get this far without meeting these rules.
void require_cublaslt(const GemmProblem& problem, const Options& options) {
  if (!is_grouped(problem) && !options.batch_invariant) return;
  throw Error(Fault::unsupported,
              std::string(is_grouped(problem) ? "a grouped product" : "batch_invariant") +
                  " on CUDA takes no float32 operands; use bfloat16, float16 or FP8");
}

// Hopper's tensor cores transpose 16-bit weights only, so bytes take a portable kernel. With many
// rows in a group, or one matrix for all, a copy and then the usual kernel are faster.
bool is_read_transposed(const GemmProblem& problem, const Options& options) {
  const Matrix &a = problem.a.values, &b = problem.b.values;
  if (is_packed(b.type)) return has_transposed_codes(problem);
  if (size_of(b.type) > 2 || is_loadable(b) || 2 * b.rows > kLargestAxis ||
      !is_loadable(transposed(b))) {
    return false;
  }
  if (size_of(b.type) == 2) return true;
  const Groups& groups = problem.groups;
  if (!has_row_groups(groups) || !has_whole_pieces(transposed(b), 16)) return false;
  if (options.forced_plan) return forces_portable(options);
  const int64_t even = groups.kind == Groups::Kind::masked ? a.rows : ceil_div(a.rows, b.batches);
  return groups.are_experts || options.batch_invariant ||
         (groups.expected_rows > 0 ? groups.expected_rows : even) <= kMostRowsWithoutCopy;
}

Kernel kernel_for(const GemmProblem& problem, const Call& call) {
  const DType type = problem.b.values.type;
  const bool transposed = is_read_transposed(problem, call.options);
  const bool hopper_lacks_it = is_packed(type) ? is_better_streamed(problem, call.options)
                                               : transposed && size_of(type) == 1;
  return {.is_portable = hopper_lacks_it || forces_portable(call.options) ||
                         !device_facts(call.device).runs_hopper_kernels,
          .reads_transposed = transposed};
}

// The gated product quantises in blocks of one size, which also serves a row that is no longer.
bool has_gated_blocks(const Matrix& out, const Scales& out_scales) {
  const int shift = out_scales.col_shift;
  return !is_fp8(out.type) || shift == GatedHalf::kBlockShift ||
         out.cols <= 1 << smaller(shift, GatedHalf::kBlockShift);
}

void run_on_tensor_cores(const GemmProblem& problem, Call& call) {
  const Product product = prepare(problem, std::nullopt, call);
  if (has_row_groups(problem.groups))
    lay_out_groups(problem.groups, problem.out, product.schedule.table, call);
  launch(product, call);
}

}  // namespace

Path path_of(const GemmProblem& problem, const Call& call) {
  if (has_nothing_to_sum(problem)) return Path::epilogue_only;
  if (is_packed(problem.a.values.type) || is_packed(problem.b.values.type)) {
    if (has_decodable_weights(problem, call.options)) return Path::tensor_cores;
    if (!problem.b_packing.in_fp8) return Path::widened;
    throw Error(Fault::unsupported, "compute_dtype on CUDA takes no strides of 2^31 bytes or more");
  }
  if (needs_scalar_gemm(problem)) return Path::scalar;
  if (may_overflow_int32(problem)) return Path::in_parts;
  if (needs_second_pass(problem)) return Path::two_passes;
  return takes_cublaslt(problem, call) ? Path::cublaslt : Path::tensor_cores;
}

bool can_fuse_gate(const GemmProblem& problem, const Scales& out_scales, const Call& call) {
  const DType type = problem.b.values.type;
  const Kernel kernel = kernel_for(problem, call);
  return !kernel.is_portable && !kernel.reads_transposed &&
         (type == DType::e4m3 || type == DType::bf16) && problem.a.values.type == type &&
         (problem.out.type == type || size_of(problem.out.type) == 2) &&
         !is_fine(problem.a.scales) && !is_fine(problem.b.scales) && problem.out.cols % 4 == 0 &&
         has_gated_blocks(problem.out, out_scales);
}

bool can_gate_rows(const GemmProblem& problem, const Call& call) {
  const Matrix& out = problem.out;
  const DType type = problem.a.values.type;
  if (path_of(problem, call) != Path::tensor_cores || is_integer(type)) return false;
  const Kernel kernel = kernel_for(problem, call);
  const bool hopper_has_it =
      is_packed(problem.b.values.type) && is_uncapped_silu(problem.row_gate.how);
  return (kernel.is_portable || hopper_has_it) && !kernel.reads_transposed &&
         size_of(out.type) == 2 && (out.type == type || is_fp8(type)) && has_whole_pieces(out, 4);
}

bool quantize_inside(Product& product, const PlainInput& input, const Call& call) {
  const auto* plan = std::get_if<plan::Plan>(&product.plan);
  const Matrix &x = input.x, &weight = input.norm.weight;
  const int shift = product.problem.a.scales.col_shift;
  // Its norm adds in an order of its own.
  const bool norm_suits =
      !weight.present() ||
      (weight.type == x.type && has_whole_pieces(weight, 16) && !call.options.batch_invariant);
  if (!plan || shift != 7 || size_of(x.type) != 2 || x.cols % 16 != 0 || !has_aligned_rows(x, 16) ||
      !norm_suits)
    return false;
  const auto roomy = plan::with_resident_tokens(*plan, x.rows, device_facts(call.device));
  if (!roomy) return false;
  product.plan = *roomy;
  product.plain_input = input;
  return true;
}

bool can_gather_tokens(const Product& product) {
  const auto* plan = std::get_if<plan::Plan>(&product.plan);
  const Matrix& tokens = product.problem.a.values;
  return plan && plan::kCatalog[plan->choice.instance].can_gather() &&
         has_whole_pieces(tokens, 16) && tokens.row_stride <= kLargestAxis;
}

bool can_run_in_series(const GemmProblem& problem, const Call& call) {
  const Matrix &a = problem.a.values, &b = problem.b.values;
  return is_fp8(a.type) && is_loadable(a) && is_loadable(b) &&
         path_of(problem, call) == Path::tensor_cores;
}

bool takes_group_maps(const Product& product) {
  const auto* plan = std::get_if<plan::Plan>(&product.plan);
  return plan && plan::kCatalog[plan->choice.instance].takes_group_maps();
}

Product prepare(const GemmProblem& problem, const std::optional<GatedHalf>& gated, Call& call) {
  return plan_product(problem, gated, kernel_for(problem, call), call);
}

void gemm(const GemmProblem& problem, Call& call) {
  switch (path_of(problem, call)) {
    case Path::epilogue_only:
      return apply_epilogue(problem, {}, call);
    case Path::widened:
      return gemm(widened(problem, call), call);
    case Path::scalar:
      return scalar_gemm(problem, call);
    case Path::in_parts:
      return run_in_parts(problem, call);
    case Path::two_passes:
      return run_in_two_passes(problem, call);
    case Path::cublaslt:
      require_cublaslt(problem, call.options);
      return cublaslt::gemm(problem, call);
    case Path::tensor_cores:
      return run_on_tensor_cores(problem, call);
  }
}

}  // namespace gk::cuda
