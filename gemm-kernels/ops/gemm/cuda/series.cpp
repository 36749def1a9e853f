// A series of products as one launch, so that each one's last tiles overlap the next one's first.
#include "device/layout.h"
#include "ops/gemm/cuda/product.h"
#include "ops/gemm/cuda/scalar_gemm.h"
#include "ops/gemm/hopper/group_maps.h"
#include "ops/gemm/plan/catalog.h"
#include "ops/gemm/problem.h"

namespace gk::cuda {

bool gemm_in_series(const SeriesProblem& problem, Call& call) {
  GemmProblem whole = problem.product;
  const Matrix &a = whole.a.values, &b = whole.b.values;
  if (!is_fp8(a.type) || a.cols == 0 || !is_loadable(a) || !is_loadable(b) ||
      needs_scalar_gemm(whole))
    return false;
  const int64_t groups = whole.out.batches;
  whole.groups.indices = {call.take(groups * sizeof(int32_t)), DType::i32, 1, 1, groups, 0, 0, 1};
  Product product = prepare(whole, std::nullopt, call);
  const auto* plan = std::get_if<plan::Plan>(&product.plan);
  if (!plan || !plan::kCatalog[plan->choice.instance].takes_group_maps()) return false;
  product.series = {problem.sizes, call.take(groups * hopper::kGroupMapBytes)};
  launch(product, call);
  return true;
}

}  // namespace gk::cuda
