#include "ops/gemm/plan/decoding.h"

#include <algorithm>

#include "ops/gemm/fp8_blocks.h"
#include "ops/gemm/plan/catalog.h"
#include "ops/gemm/plan/workload.h"

namespace gk::plan {
namespace {

// Microseconds, fitted to the plans of six layers at 32 to 4,096 rows on an H100. A step is 128
// weights by 128 of K. Instructions set its pace, or with many tokens the tensor cores; memory has
// no term.
constexpr double kWholeStep = 0.353, kUsualStep = 0.427, kEightBitStep = 0.507, kSlowStep = 0.591;
constexpr double kStepPerToken = 0.00308, kBusyStep = 0.205, kBusyStepPerToken = 0.00404;
constexpr double kSharedSmFactor = 0.962, kUnevenClustersFactor = 1.17;
constexpr double kThirdWarpgroupFactor = 0.95, kPairedFactor = 0.98;
constexpr double kStart = 2.13, kLateStart = 0.318;
constexpr double kStorePerResult = 1.4e-4, kExchangePerResult = 1.41e-4, kPerSplit = 0.282;

// Streaming this many weights twice costs less than this kernel's start and finish.
constexpr int64_t kSmallLayer = 4096 * 4096;

bool is_slow(const Request& request) {
  const Decoding way = decoding_for(request);
  return way != Decoding::whole && way != Decoding::fused && way != Decoding::mxfp4 &&
         way != Decoding::fp8_known;
}

double decoding_step(const Request& request) {
  if (is_slow(request)) return kSlowStep;
  if (!is_four_bit(request.weight_type)) return kEightBitStep;
  return decoding_for(request) == Decoding::whole ? kWholeStep : kUsualStep;
}

}  // namespace

Decoding decoding_for(const Request& request) {
  using enum Decoding;
  const DType codes = request.weight_type, scales = request.weight_scale_type;
  if (is_fp8(request.token_type)) {
    const bool has_known_tables =
        has_one_scale_in_block(request.group_shift)
            ? size_of(scales) > 1
            : scales == DType::e8m0 && request.group_shift > 4 && !request.has_zero_points;
    return has_known_tables ? fp8_known : fp8_computed;
  }
  const bool beside_bf16 = request.token_type == DType::bf16,
             has_long_groups = request.group_shift > 4;
  if (is_integer(type_row(codes).element)) {
    if (has_long_groups && scales == request.token_type) return whole;
    return has_long_groups && beside_bf16 && scales == DType::f16 && is_four_bit(codes) ? fused
                                                                                        : integers;
  }
  if (!beside_bf16 || !is_e2m1(codes)) return other_levels;
  return scales == DType::e4m3                      ? nvfp4
         : scales == DType::e8m0 && has_long_groups ? mxfp4
                                                    : other_levels;
}

bool has_too_few_rows_to_decode(const Request& request) {
  const bool is_small = !request.groups && int64_t{request.n} * request.k <= kSmallLayer;
  return request.rows_per_group() <= (is_slow(request) || is_small ? 32 : 16);
}

double estimate_decoding(const Plan& plan, const Request& request, const DeviceFacts& device) {
  const Choice& choice = plan.choice;
  const Instance& instance = kCatalog[choice.instance];
  const Workload work = workload_of(plan, request, device);
  double step = std::max(decoding_step(request) + kStepPerToken * instance.tokens(),
                         kBusyStep + kBusyStepPerToken * instance.tokens());
  if (instance.tokens() >= 192 && choice.pairing == Pairing::tokens) step *= kPairedFactor;
  if (instance.warpgroups == 3) step *= kThirdWarpgroupFactor;
  step *= instance.weights() / 128.0 * instance.stage_cols() / 128;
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
