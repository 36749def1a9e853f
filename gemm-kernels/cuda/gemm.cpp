// Sends each product to the code that does it.
#include <string_view>

#include "core/error.h"
#include "cublaslt/gemm.h"
#include "cuda/backend.h"
#include "cuda/epilogue.h"
#include "cuda/groups.h"
#include "cuda/product.h"

namespace gk::cuda {
namespace {

bool goes_to_cublaslt(const GemmProblem& problem, const Options& options) {
  const bool grouped = problem.groups.kind != Groups::Kind::none;
  if (problem.a.values.type == DType::f32) {
    if (!grouped && !options.batch_invariant) return true;
    throw Error(Fault::unsupported,
                std::string(grouped ? "a grouped product" : "batch_invariant") +
                    " on CUDA takes no float32 operands; use bfloat16, float16 or FP8");
  }
  if (is_fp8(problem.a.values.type) || grouped || options.batch_invariant) return false;
  if (options.forced_plan) return std::string_view(options.forced_plan) == cublaslt::kPlanName;
  return cublaslt::fuses_epilogue(problem);  // ours fuses any, which beats a second pass
}

}  // namespace

void gemm(const GemmProblem& problem, Call& call) {
  const bool grouped = problem.groups.kind != Groups::Kind::none;
  if (problem.a.values.cols == 0 || (grouped && problem.groups.indices.cols == 0)) {
    return apply_epilogue(problem, {}, call);
  }
  if (goes_to_cublaslt(problem, call.options)) return cublaslt::gemm(problem, call);
  const Product product = prepare(problem, std::nullopt, call);
  if (grouped) lay_out_groups(problem.groups, problem.out, product.table, call);
  launch(product, call);
}

}  // namespace gk::cuda
