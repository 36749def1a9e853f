#include "cuda/product.h"

#include <algorithm>
#include <map>

#include "core/error.h"
#include "core/formats.h"
#include "cuda/copy.h"
#include "cuda/layout.h"
#include "cuda/runtime.h"
#include "hopper/launch.h"

namespace gk::cuda {
namespace {

// Kernels count rows, and bytes of K, in 32 bits, with room for a last partial tile.
constexpr int64_t kLargestAxis = (int64_t{1} << 31) - (1 << 16);
constexpr size_t kRememberedPlans = 4096;

bool is_fine(const Scales& scales) { return scales.present() && scales.col_shift < 7; }

// The longest aligned run of weights, a power of two, that never spans two scales.
int weights_per_scale(const Scales& scales) {
  if (!scales.present() || hopper::applies_in_epilogue(scales) || scales.row_shift == kWholeAxis)
    return 128;
  int64_t run = std::max<int64_t>((1 << scales.row_shift) / scales.row_step, 1);
  while (run > 1 && scales.first_row % (run * scales.row_step) >= scales.row_step) run /= 2;
  return int(run);
}

int32_t narrow(int64_t size, const char* what) {
  if (size <= kLargestAxis) return int32_t(size);
  throw Error(Fault::unsupported, std::string(what) + " is " + std::to_string(size) +
                                      ", but CUDA kernels take at most " +
                                      std::to_string(kLargestAxis));
}

// wgmma can transpose 16-bit operands only.
bool is_read_transposed(const Matrix& weights) {
  return size_of(weights.type) == 2 && !hopper::is_loadable(weights) &&
         2 * weights.rows <= kLargestAxis && hopper::is_loadable(transposed(weights));
}

plan::Request request_for(const GemmProblem& problem, const std::optional<GatedHalf>& gated,
                          const Options& options) {
  const Matrix &a = problem.a.values, &b = problem.b.values;
  plan::Request request;
  request.m = narrow(a.rows, "the number of rows of a");
  request.n = narrow(b.rows, "the number of rows of b");
  request.k =
      narrow(a.cols * size_of(a.type), "the length of a row of a, in bytes,") / size_of(a.type);
  if (problem.groups.kind == Groups::Kind::along_k) {
    request.k_groups = narrow(problem.groups.indices.cols, "the number of groups");
  } else if (problem.groups.kind != Groups::Kind::none || b.batches > 1) {
    request.groups = narrow(b.batches, "the number of groups");
    request.batched = problem.groups.kind == Groups::Kind::none;
    request.masked = problem.groups.kind != Groups::Kind::offsets;
    const int64_t even = request.masked ? a.rows : ceil_div(a.rows, b.batches);
    request.expected_rows =
        std::min(problem.groups.expected_rows > 0 ? problem.groups.expected_rows : even, a.rows);
  }
  request.max_sms = options.max_sms;
  request.batch_invariant = options.batch_invariant;
  request.transposed = is_read_transposed(b);
  request.token_type = a.type;
  request.weight_type = b.type;
  request.fine_scales = is_fine(problem.a.scales) || is_fine(problem.b.scales) ||
                        (is_integer(a.type) && !sums_in_integers(problem));
  request.weights_per_scale = weights_per_scale(problem.b.scales);
  if (gated) {
    request.gated = true;
    request.weights_per_scale =
        std::min(request.weights_per_scale, weights_per_scale(gated->up.scales));
    request.needs_swapped = !hopper::has_whole_pieces(problem.out, 16);
  }
  return request;
}

// Weighing the candidates takes longer than a launch, so each thread remembers its results.
plan::Plan remembered_plan(const plan::Request& request, int device) {
  thread_local std::map<std::pair<plan::Request, int>, plan::Plan> plans;
  if (const auto found = plans.find({request, device}); found != plans.end()) return found->second;
  if (plans.size() >= kRememberedPlans) plans.clear();
  return plans[{request, device}] = plan::best_plan(request, device_facts(device));
}

void make_loadable(Matrix& matrix, Call& call) {
  if (!hopper::is_loadable(matrix)) matrix = packed_copy(matrix, call);
}

}  // namespace

bool can_fuse_gate(const GemmProblem& problem, const GatedHalf&) {
  const DType type = problem.b.values.type;
  return (type == DType::e4m3 || type == DType::bf16) && problem.a.values.type == type &&
         problem.out.type == type && !is_read_transposed(problem.b.values) &&
         !is_fine(problem.a.scales) && !is_fine(problem.b.scales) && problem.out.cols % 4 == 0;
}

Product prepare(const GemmProblem& problem, const std::optional<GatedHalf>& gated, Call& call) {
  const plan::Request request = request_for(problem, gated, call.options);
  const char* forced = call.options.forced_plan;
  Product product{problem, gated,
                  forced ? plan::parse_plan(forced, request, device_facts(call.device))
                         : remembered_plan(request, call.device)};
  if (call.report) *call.report += plan::describe(product.plan) + "\n";
  if (call.candidates) {
    for (const plan::Plan& plan : plan::candidates(request, device_facts(call.device)))
      *call.candidates += plan::describe(plan) + "\n";
  }
  product.table = product.plan.schedule.table;
  if (request.groups && !request.batched)
    product.table.bands = static_cast<Band*>(call.take(sizeof(Band) * product.table.capacity));
  return product;
}

void launch(const Product& product, Call& call) {
  Product loadable = product;
  make_loadable(loadable.problem.a.values, call);
  if (!is_read_transposed(product.problem.b.values)) make_loadable(loadable.problem.b.values, call);
  if (loadable.gated) make_loadable(loadable.gated->up.values, call);
  if (!call.dry_run) hopper::launch(loadable, call);
}

}  // namespace gk::cuda
