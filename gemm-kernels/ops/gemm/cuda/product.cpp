#include "ops/gemm/cuda/product.h"

#include <map>

#include "core/formats.h"
#include "device/copy.h"
#include "device/facts.h"
#include "device/layout.h"
#include "ops/gemm/cuda/request.h"
#include "ops/gemm/decoding/fp8_tokens.h"
#include "ops/gemm/hopper/launch.h"
#include "ops/gemm/portable/launch.h"
#include "ops/gemm/portable/reorder.h"

namespace gk::cuda {
namespace {

constexpr size_t kRememberedPlans = 4096;

template <class Plan>
struct Planner {
  Plan (*best)(const plan::Request&, const DeviceFacts&);
  Plan (*parse)(const std::string&, const plan::Request&, const DeviceFacts&);
  std::vector<Plan> (*candidates)(const plan::Request&, const DeviceFacts&);

  // Weighing the candidates takes longer than a launch, so each thread remembers its results.
  Plan remembered(const plan::Request& request, int device) const {
    thread_local std::map<std::pair<plan::Request, int>, Plan> plans;
    if (const auto found = plans.find({request, device}); found != plans.end())
      return found->second;
    if (plans.size() >= kRememberedPlans) plans.clear();
    const Plan plan = best(request, device_facts(device));
    return plans[{request, device}] = plan;
  }

  void choose(const plan::Request& request, const Call& call, Product& product) const {
    const char* forced = call.options.forced_plan;
    const Plan chosen = forced ? parse(forced, request, device_facts(call.device))
                               : remembered(request, call.device);
    if (call.report) *call.report += plan::describe(chosen) + "\n";
    if (call.candidates) {
      for (const Plan& plan : candidates(request, device_facts(call.device)))
        *call.candidates += plan::describe(plan) + "\n";
    }
    product.plan = chosen;
    product.schedule = chosen.schedule;
  }
};

constexpr Planner<plan::Plan> kHopper = {plan::best_plan, plan::parse_plan, plan::candidates};
constexpr Planner<plan::PortablePlan> kPortable = {
    plan::best_portable_plan, plan::parse_portable_plan, plan::portable_candidates};

// The portable kernels fetch a row's last 16 bytes whole, and an operand may end before those do.
Matrix loadable_form(const Matrix& matrix, bool is_portable, Call& call) {
  const bool suits = is_loadable(matrix) && (!is_portable || has_whole_pieces(matrix, 16));
  return suits ? matrix : packed_copy(matrix, call);
}

// Codes that no kernel can load as they lie are copied, and stay codes.
Matrix loadable_codes(const Matrix& given, bool is_portable, Call& call) {
  Matrix codes = given;
  const Matrix bytes = loadable_form(bytes_of(codes), is_portable, call);
  codes.data = bytes.data;
  codes.batch_stride = bytes.batch_stride << packing_shift(codes.type);
  codes.row_stride = bytes.row_stride << packing_shift(codes.type);
  return codes;
}

}  // namespace

Product plan_product(const GemmProblem& problem, const std::optional<GatedHalf>& gated,
                     const Kernel& kernel, Call& call) {
  const plan::Request request = request_for(problem, gated, kernel.reads_transposed, call.options);
  Product product{problem, gated, {}};
  product.is_transposed = kernel.reads_transposed;
  if (kernel.is_portable) {
    kPortable.choose(request, call, product);
  } else {
    kHopper.choose(request, call, product);
  }
  TileTable& table = product.schedule.table;
  if (request.groups && !request.batched)
    table.bands = static_cast<Band*>(call.take(sizeof(Band) * table.capacity));
  if (const auto* plan = std::get_if<plan::Plan>(&product.plan); plan && plan->claims_tiles)
    table.claims = static_cast<uint32_t*>(call.take(sizeof(uint32_t)));
  if (request.k_groups) {
    const Matrix& ends = problem.groups.indices;
    product.schedule.k_ends = {ends.data, ends.col_stride, size_of(request.token_type),
                               ends.type == DType::i64};
  }
  return product;
}

void launch(const Product& product, Call& call) {
  Product loadable = product;
  Matrix &a = loadable.problem.a.values, &b = loadable.problem.b.values;
  if (product.problem.b_packing.order.present()) a = portable::in_stored_order(product, call);
  const bool is_portable = std::holds_alternative<plan::PortablePlan>(product.plan);
  const auto form = [&](const Matrix& matrix) {
    return (is_packed(matrix.type) ? loadable_codes : loadable_form)(matrix, is_portable, call);
  };
  if (product.problem.b_packing.in_fp8)
    loadable.problem.a = decoding::cast_tokens(loadable_form(a, true, call), call);
  a = form(a);
  b = product.is_transposed ? transposed(form(transposed(b))) : form(b);
  if (loadable.gated) loadable.gated->up.values = form(loadable.gated->up.values);
  if (const auto* plan = std::get_if<plan::Plan>(&product.plan)) {
    if (!call.dry_run) hopper::launch(loadable, *plan, call);
  } else {
    portable::launch(loadable, std::get<plan::PortablePlan>(product.plan), call);
  }
}

}  // namespace gk::cuda
