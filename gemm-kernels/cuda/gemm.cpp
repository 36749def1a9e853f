// Sends each product to the code that does it.
#include <string_view>

#include "core/error.h"
#include "cublaslt/gemm.h"
#include "cuda/backend.h"
#include "cuda/copy.h"
#include "cuda/epilogue.h"
#include "cuda/groups.h"
#include "cuda/product.h"

namespace gk::cuda {
namespace {

bool is_grouped(const GemmProblem& problem) { return problem.groups.kind != Groups::Kind::none; }

// For operands that our own kernels cannot multiply.
void require_cublaslt(const GemmProblem& problem, const Options& options, const char* operands) {
  if (!is_grouped(problem) && !options.batch_invariant) return;
  throw Error(Fault::unsupported,
              std::string(is_grouped(problem) ? "a grouped product" : "batch_invariant") +
                  " on CUDA takes no " + operands);
}

// Tensor cores add 32 products before a scale can be applied.
bool has_scale_per_column(const Operand& operand) {
  return operand.scales.present() && operand.scales.col_shift == 0;
}

void multiply_in_fp32(GemmProblem problem, Call& call) {
  for (Operand* operand : {&problem.a, &problem.b}) {
    const Matrix wide =
        take_matrix(DType::f32, 1, operand->values.rows, operand->values.cols, call);
    dequantize({*operand, wide}, call);
    *operand = {wide, {}};
  }
  cublaslt::gemm(problem, call);
}

bool prefers_cublaslt(const GemmProblem& problem, const Options& options) {
  if (is_fp8(problem.a.values.type) || is_grouped(problem) || options.batch_invariant) return false;
  if (options.forced_plan) return std::string_view(options.forced_plan) == cublaslt::kPlanName;
  return cublaslt::fuses_epilogue(problem);  // ours fuses any, which beats a second pass
}

}  // namespace

void gemm(const GemmProblem& problem, Call& call) {
  const bool grouped = is_grouped(problem);
  if (problem.a.values.cols == 0 || (grouped && problem.groups.indices.cols == 0)) {
    return apply_epilogue(problem, {}, call);
  }
  if (has_scale_per_column(problem.a) || has_scale_per_column(problem.b)) {
    require_cublaslt(problem, call.options, "scale per element along K; use blocks of 32 or more");
    return multiply_in_fp32(problem, call);
  }
  if (problem.a.values.type == DType::f32) {
    require_cublaslt(problem, call.options, "float32 operands; use bfloat16, float16 or FP8");
    return cublaslt::gemm(problem, call);
  }
  if (prefers_cublaslt(problem, call.options)) return cublaslt::gemm(problem, call);
  const Product product = prepare(problem, std::nullopt, call);
  if (grouped) lay_out_groups(problem.groups, problem.out, product.table, call);
  launch(product, call);
}

}  // namespace gk::cuda
