#include "ops/gemm/plan/decoding.h"

#include "core/formats.h"
#include "ops/gemm/plan/catalog.h"
#include "ops/gemm/plan/workload.h"

namespace gk::plan {
namespace {

// Microseconds, fitted to the plans of six layers at 16 to 4,096 rows on an H200. Instructions set
// the pace, so memory has no term.
constexpr double kWholeStep = 0.405, kUsualStep = 0.539, kSlowStep = 0.68, kStepPerToken = 0.00282;
constexpr double kTwoPartsFactor = 1.83, kSharedSmFactor = 0.941, kUnevenClustersFactor = 1.23;
constexpr double kStart = 1.81, kLateStart = 0.31;
constexpr double kStorePerResult = 1.25e-4, kExchangePerResult = 2.16e-4, kPerSplit = 0.16;

bool is_slow(const Request& request) {
  return request.groups_of_16 || decoding_for(request) == Decoding::lookup;
}

}  // namespace

Decoding decoding_for(const Request& request) {
  const DType scales = request.weight_scale_type;
  const bool are_integers = is_integer(request.weight_type) && !request.groups_of_16;
  if (are_integers && scales == request.token_type) return Decoding::whole;
  if (request.token_type != DType::bf16) return Decoding::lookup;
  if (are_integers && scales == DType::f16) return Decoding::fused;
  const bool are_bytes = scales == DType::e8m0 || scales == DType::e4m3;
  return is_e2m1(request.weight_type) && are_bytes ? Decoding::e2m1 : Decoding::lookup;
}

bool has_too_few_rows_to_decode(const Request& request) {
  return request.rows_per_group() <= (is_slow(request) ? 32 : 16);
}

// A copy would change a row's bits, and hold masked groups that have no rows.
bool has_too_many_rows_to_decode(const Request& request) {
  return !request.batch_invariant && (!request.masked || request.batched) &&
         request.rows_per_group() > (is_slow(request) ? 448 : 1536);
}

double estimate_decoding(const Plan& plan, const Request& request, const DeviceFacts& device) {
  const Choice& choice = plan.choice;
  const Instance& instance = kCatalog[choice.instance];
  const Workload work = workload_of(plan, request, device);
  const bool is_whole = decoding_for(request) == Decoding::whole;
  double step = (is_slow(request) ? kSlowStep
                 : is_whole       ? kWholeStep
                                  : kUsualStep) +
                kStepPerToken * instance.tokens();
  if (instance.parts == 2) step *= kTwoPartsFactor;
  if (work.blocks_per_sm > 1) {
    step *= kSharedSmFactor;
  } else if (choice.share > 1 && choice.splits > 2) {
    step *= kUnevenClustersFactor;
  }
  double finish = kStorePerResult * work.results;
  if (choice.splits > 1) finish += kPerSplit * choice.splits + kExchangePerResult * work.results;
  return kStart + (choice.share == 1 ? kLateStart : 0) +
         work.tiles_per_sm * (work.steps * step + finish / work.blocks_per_sm);
}

}  // namespace gk::plan
