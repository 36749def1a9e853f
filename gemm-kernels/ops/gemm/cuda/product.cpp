#include "ops/gemm/cuda/product.h"

#include <algorithm>
#include <map>

#include "core/error.h"
#include "core/formats.h"
#include "device/copy.h"
#include "device/layout.h"
#include "device/runtime.h"
#include "ops/gemm/cuda/groups.h"
#include "ops/gemm/hopper/launch.h"
#include "ops/gemm/integers.h"
#include "ops/gemm/portable/launch.h"
#include "ops/gemm/portable/reorder.h"

namespace gk::cuda {
namespace {

// Kernels count rows, and bytes of K, in 32 bits, with room for a last partial tile.
constexpr int64_t kLargestAxis = (int64_t{1} << 31) - (1 << 16);
constexpr size_t kRememberedPlans = 4096;
constexpr int64_t kMostRowsWithoutCopy = 128;

bool is_fine(const Scales& scales) { return scales.present() && scales.col_shift < 7; }

// The longest aligned run of weights, a power of two, that never spans two scales.
int weights_per_scale(const Scales& scales) {
  if (!scales.present() || applies_in_epilogue(scales) || scales.row_shift == kWholeAxis)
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

bool has_long_strides(const auto& view) {
  return std::max(view.row_stride, view.col_stride) > kLargestAxis / size_of(view.type);
}

bool forces_portable(const Options& options) {
  return options.forced_plan &&
         std::string_view(options.forced_plan).starts_with(plan::kPortablePrefix);
}

// Hopper's tensor cores transpose 16-bit weights only, so bytes take a portable kernel. With many
// rows in a group, or one matrix for all, a copy and then the usual kernel are faster.
bool is_read_transposed(const GemmProblem& problem, const Options& options) {
  const Matrix &a = problem.a.values, &b = problem.b.values;
  if (is_packed(b.type) || size_of(b.type) > 2 || is_loadable(b) || 2 * b.rows > kLargestAxis ||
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
  request.transposed = is_read_transposed(problem, options);
  request.token_type = a.type;
  request.weight_type = b.type;
  request.fine_scales = is_fine(problem.a.scales) || is_fine(problem.b.scales) ||
                        (is_integer(a.type) && !sums_in_integers(problem));
  request.long_strides = has_long_strides(a) || has_long_strides(problem.a.scales) ||
                         has_long_strides(b) || has_long_strides(problem.b.scales) ||
                         has_long_strides(problem.b_packing.zero_points);
  if (is_packed(b.type)) request.weight_scale_type = problem.b.scales.type;
  request.weights_per_scale = weights_per_scale(problem.b.scales);
  if (gated) {
    request.gated = true;
    request.weights_per_scale =
        std::min(request.weights_per_scale, weights_per_scale(gated->up.scales));
    request.needs_swapped = !has_whole_pieces(problem.out, 16);
  }
  return request;
}

bool runs_hopper_kernels(const Call& call) {
  return device_facts(call.device).runs_hopper_kernels && !forces_portable(call.options);
}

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

}  // namespace

bool can_fuse_gate(const GemmProblem& problem, const Call& call) {
  const DType type = problem.b.values.type;
  return (type == DType::e4m3 || type == DType::bf16) && problem.a.values.type == type &&
         problem.out.type == type && !is_read_transposed(problem, call.options) &&
         !is_fine(problem.a.scales) && !is_fine(problem.b.scales) && problem.out.cols % 4 == 0 &&
         runs_hopper_kernels(call);
}

bool can_stream_four_bit(const GemmProblem& problem, const Call& call) {
  const Matrix& b = problem.b.values;
  const bool has_aligned_rows =
      b.col_stride == 1 && reinterpret_cast<uintptr_t>(b.data) % 16 == 0 &&
      (b.rows == 1 || b.row_stride % 32 == 0) && (b.batches == 1 || b.batch_stride % 32 == 0);
  const Scales& scales = problem.b.scales;
  const bool has_groups_in_rows =
      scales.col_shift >= 5 && (scales.row_shift == 0 || scales.row_shift == kWholeAxis);
  return is_four_bit(b.type) && has_aligned_rows && b.cols > 0 && has_groups_in_rows &&
         plan::streams_four_bit(request_for(problem, std::nullopt, call.options));
}

Product prepare(const GemmProblem& problem, const std::optional<GatedHalf>& gated, Call& call) {
  const plan::Request request = request_for(problem, gated, call.options);
  Product product{problem, gated, {}};
  product.is_transposed = request.transposed;
  const bool needs_portable =
      is_packed(request.weight_type) || (request.transposed && size_of(request.weight_type) == 1);
  if (!needs_portable && runs_hopper_kernels(call)) {
    kHopper.choose(request, call, product);
  } else {
    kPortable.choose(request, call, product);
  }
  TileTable& table = product.schedule.table;
  if (request.groups && !request.batched)
    table.bands = static_cast<Band*>(call.take(sizeof(Band) * table.capacity));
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
  const auto form = [&](const Matrix& matrix) { return loadable_form(matrix, is_portable, call); };
  a = form(a);
  if (!is_packed(b.type)) b = product.is_transposed ? transposed(form(transposed(b))) : form(b);
  if (loadable.gated) loadable.gated->up.values = form(loadable.gated->up.values);
  if (call.dry_run) return;
  if (const auto* plan = std::get_if<plan::Plan>(&product.plan)) {
    hopper::launch(loadable, *plan, call);
  } else {
    portable::launch(loadable, std::get<plan::PortablePlan>(product.plan), call);
  }
}

}  // namespace gk::cuda
