// A series of products as one launch, so that each one's last tiles overlap the next one's first.
#include "ops/gemm/dispatch.h"
#include "ops/gemm/hopper/group_maps.h"
#include "ops/gemm/problem.h"

namespace gk::cuda {

bool gemm_in_series(const SeriesProblem& problem, Call& call) {
  GemmProblem whole = problem.product;
  if (!can_run_in_series(whole, call)) return false;
  const int64_t groups = whole.out.batches;
  whole.groups.indices = {call.take(groups * sizeof(int32_t)), DType::i32, 1, 1, groups, 0, 0, 1};
  Product product = prepare(whole, std::nullopt, call);
  if (!takes_group_maps(product)) return false;
  product.series = {problem.sizes, call.take(groups * hopper::kGroupMapBytes)};
  launch(product, call);
  return true;
}

}  // namespace gk::cuda
