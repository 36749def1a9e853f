// Sends each product to the code that does it.
#include <string_view>

#include "core/error.h"
#include "device/copy.h"
#include "device/layout.h"
#include "ops/gemm/cublaslt/gemm.h"
#include "ops/gemm/cuda/epilogue.h"
#include "ops/gemm/cuda/groups.h"
#include "ops/gemm/cuda/product.h"
#include "ops/gemm/cuda/scalar_gemm.h"
#include "ops/gemm/cuda/widen.h"
#include "ops/gemm/integers.h"
#include "ops/gemm/problem.h"

namespace gk::cuda {
namespace {

bool is_grouped(const GemmProblem& problem) { return problem.groups.kind != Groups::Kind::none; }

// Of the fast kernels, only cuBLASLt's multiply fp32.
void require_cublaslt(const GemmProblem& problem, const Options& options) {
  if (!is_grouped(problem) && !options.batch_invariant) return;
  throw Error(Fault::unsupported,
              std::string(is_grouped(problem) ? "a grouped product" : "batch_invariant") +
                  " on CUDA takes no float32 operands; use bfloat16, float16 or FP8");
}

// Such a product is one read of its weights, which our kernel starts sooner.
bool is_batch_of_few_rows(const GemmProblem& problem) {
  const Matrix &a = problem.a.values, &b = problem.b.values;
  return b.batches > 1 && a.rows <= 128 && is_loadable(a) &&
         (is_loadable(b) || is_loadable(transposed(b)));
}

// cuBLASLt would leave that to the memory system, which adds a product that is already rounded.
bool adds_in_place(const GemmProblem& problem) {
  return problem.c.present() && problem.c.data == problem.out.data && problem.beta == 1.0f;
}

bool prefers_cublaslt(const GemmProblem& problem, const Options& options) {
  if (size_of(problem.a.values.type) == 1 || is_grouped(problem) || options.batch_invariant)
    return false;
  if (options.forced_plan) return std::string_view(options.forced_plan) == cublaslt::kPlanName;
  if (is_batch_of_few_rows(problem) || adds_in_place(problem)) return false;
  return cublaslt::fuses_epilogue(problem);  // ours fuses any, which beats a second pass
}

// Our kernels read no integer terms, and write int32 sums only as they are. Groups have no terms.
bool needs_second_pass(const GemmProblem& p) {
  if (p.out.type == DType::i32) {
    return p.bias.present() || p.c.present() || p.alpha64 != 1.0 ||
           p.activation != Activation::none;
  }
  return p.bias.type == DType::i32 || p.c.type == DType::i32 || is_integer(p.c.type);
}

void run_in_two_passes(const GemmProblem& problem, Call& call) {
  const Matrix& out = problem.out;
  const DType type = out.type == DType::i32 ? DType::i32 : DType::f32;
  GemmProblem sums;
  sums.a = problem.a;
  sums.b = problem.b;
  sums.counts_bits = problem.counts_bits;
  sums.out = take_matrix(type, out.batches, out.rows, out.cols, call);
  gemm(sums, call);
  apply_epilogue(problem, sums.out, call);
}

// Tensor cores sum in int32, which would wrap, so K is cut into parts that cannot.
void run_in_parts(const GemmProblem& problem, Call& call) {
  const Matrix &a = problem.a.values, &b = problem.b.values, &out = problem.out;
  const int64_t length = longest_int32_sum(a.type, b.type), parts = ceil_div(a.cols, length);
  const Matrix sums = take_matrix(DType::i32, parts * out.batches, out.rows, out.cols, call);
  const auto moved = [](Matrix matrix, int64_t elements) {
    const uintptr_t address = reinterpret_cast<uintptr_t>(matrix.data);
    matrix.data = reinterpret_cast<void*>(address + elements * size_of(matrix.type));
    return matrix;
  };
  for (int64_t index = 0; index < parts; ++index) {
    GemmProblem part;
    part.a.values = moved(a, index * length * a.col_stride);
    part.b.values = moved(b, index * length * b.col_stride);
    part.a.values.cols = part.b.values.cols = smaller(length, a.cols - index * length);
    part.out = moved(sums, index * out.batches * sums.batch_stride);
    part.out.batches = out.batches;
    part.groups = problem.groups;
    gemm(part, call);
  }
  apply_epilogue(problem, sums, call);
}

void run_on_tensor_cores(const GemmProblem& problem, Call& call) {
  const Product product = prepare(problem, std::nullopt, call);
  if (has_row_groups(problem.groups))
    lay_out_groups(problem.groups, problem.out, product.schedule.table, call);
  launch(product, call);
}

}  // namespace

void gemm(const GemmProblem& problem, Call& call) {
  if (problem.a.values.cols == 0 || (is_grouped(problem) && problem.groups.indices.cols == 0)) {
    return apply_epilogue(problem, {}, call);
  }
  if (is_packed(problem.a.values.type) || is_packed(problem.b.values.type)) {
    if (can_stream_four_bit(problem, call)) return run_on_tensor_cores(problem, call);
    return gemm(widened(problem, call), call);
  }
  if (needs_scalar_gemm(problem)) return scalar_gemm(problem, call);
  if (may_overflow_int32(problem)) return run_in_parts(problem, call);
  if (needs_second_pass(problem)) return run_in_two_passes(problem, call);
  if (problem.a.values.type == DType::f32) {
    require_cublaslt(problem, call.options);
    return cublaslt::gemm(problem, call);
  }
  if (prefers_cublaslt(problem, call.options)) return cublaslt::gemm(problem, call);
  run_on_tensor_cores(problem, call);
}

}  // namespace gk::cuda
