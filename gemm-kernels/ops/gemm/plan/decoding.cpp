#include "ops/gemm/plan/decoding.h"

#include "ops/gemm/fp8_blocks.h"
#include "ops/gemm/plan/catalog.h"
#include "ops/gemm/plan/workload.h"

namespace gk::plan {
namespace {

// Microseconds, fitted to the plans of six layers at 16 to 4,096 rows on an H200. Instructions set
// the pace, so memory has no term.
constexpr double kWholeStep = 0.405, kUsualStep = 0.539, kSlowStep = 0.68, kStepPerToken = 0.00282;
constexpr double kSharedSmFactor = 0.941, kUnevenClustersFactor = 1.23;
constexpr double kStart = 1.81, kLateStart = 0.31;
constexpr double kStorePerResult = 1.25e-4, kExchangePerResult = 2.16e-4, kPerSplit = 0.16;

bool is_slow(const Request& request) {
  const Decoding way = decoding_for(request);
  return way != Decoding::whole && way != Decoding::fused && way != Decoding::mxfp4;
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
  return request.rows_per_group() <= (is_slow(request) ? 32 : 16);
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
