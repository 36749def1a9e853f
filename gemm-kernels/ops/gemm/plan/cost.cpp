#include "ops/gemm/plan/cost.h"

#include <algorithm>
#include <cmath>
#include <initializer_list>

#include "ops/gemm/plan/catalog.h"
#include "ops/gemm/plan/cost_constants.h"
#include "ops/gemm/plan/decoding.h"
#include "ops/gemm/plan/wide.h"
#include "ops/gemm/plan/workload.h"

namespace gk::plan {
namespace {

using namespace cost;

// Sweeps have no batch-invariant products, so these are not among the fitted constants.
constexpr double kPerRelay = 0.17, kRelayPerStage = 0.004;

// Limits that are close together cost more than the greatest of them.
double soft_max(std::initializer_list<double> times) {
  double sum = 0;
  for (const double time : times) sum += time * time * time * time;
  return std::sqrt(std::sqrt(sum));
}

// Of one stage, for a scale on each of wgmma's columns.
double column_scale_time(const Instance& instance) {
  const bool has_them = !instance.swapped && instance.scaling >= Scaling::rows;
  return has_them ? kPerColumnScale * instance.width * instance.scale_sets() : 0;
}

// Of one stage, on the tensor cores.
double tensor_time(const Instance& instance, double warpgroups) {
  return warpgroups * instance.parts * (kTensorTime + kTensorPerColumn * instance.width) +
         column_scale_time(instance);
}

// Of one stage, for a warpgroup that has the tensor cores to itself.
double warpgroup_time(const Instance& instance) {
  const bool overlaps = instance.in_flight > 1 || instance.scaling == Scaling::none;
  double part = overlaps ? kOverlappedPartTime + kOverlappedPerColumn * instance.width
                         : kSerialPartTime + kSerialPerColumn * instance.width;
  if (instance.swapped)
    part += kSwappedPerWarpgroup * instance.warpgroups + kSwappedPerColumn * instance.width;
  const int scales = instance.weights_per_scale() > 1 ? instance.weight_scales() : 1;
  return instance.parts * (part + column_scale_time(instance)) + kPerBlockScale * scales;
}

// Groups end in partial tiles and leave some SMs with a tile more, and both hurt wide tiles most.
// Pairs are spread evenly over the GPU, which single blocks are not.
double grouping_factor(const Plan& plan, const Workload& work) {
  const Instance& instance = kCatalog[plan.choice.instance];
  double factor = plan.choice.pairing == Pairing::tokens ? kGroupedPairFactor : 1.0;
  if (!instance.swapped && instance.tokens() * instance.weights() > 128 * 128)
    factor += kGroupedWideTileLoss / work.tiles_per_sm;
  return factor;
}

// What the limits below miss.
double shape_factor(const Plan& plan, const Request& request, const Workload& work) {
  const Instance& instance = kCatalog[plan.choice.instance];
  // With few rows, most of such a block's shared memory holds nothing.
  if (!instance.swapped && work.most_rows <= 32)
    return work.most_rows <= 16 ? kUpTo16RowsFactor : kUpTo32RowsFactor;
  if (instance.swapped) return instance.gated && instance.width >= 64 ? kWideGatedFactor : 1.0;
  if (plan.choice.pairing != Pairing::weights) return 1.0;
  // Sharing a narrow tile pays for moving in step only if that leaves its weights one reader.
  if (instance.weights() <= 64 && work.tiles_per_group > 1) return kNarrowPairFactor;
  // Pairs along the rows make for taller tiles, and so for more unused rows.
  const bool is_ragged = request.groups && work.tiles_per_group > 4;
  return is_ragged ? kTallPairFactor : 1.0;
}

double main_loop_time(const Plan& plan, const Request& request, const DeviceFacts& device,
                      const Workload& work) {
  const Instance& instance = kCatalog[plan.choice.instance];
  const double sm_steps = work.tiles_per_sm * work.steps,
               block_steps = sm_steps / work.blocks_per_sm;
  // A last wave that is partly empty runs at a higher clock.
  const double paced_steps = (work.tiles_per_sm + work.mean_tiles) / 2 * work.steps;
  const double warpgroups = work.tiles_per_sm == 1
                                ? work.most_warpgroups
                                : (work.mean_warpgroups + work.most_warpgroups) / 2;
  const double cold_bytes = work.weight_bytes / work.tiles_per_group;
  const double memory_rate = kUsableMemoryShare * device.memory_bytes_per_us;
  const double l2 =
      !request.groups && request.m > request.n
          ? work.l2_token_bytes / kL2RateOfLarger + work.l2_weight_bytes / kL2RateOfSmaller
          : work.l2_weight_bytes / kL2RateOfLarger + work.l2_token_bytes / kL2RateOfSmaller;

  // Small blocks land on SMs unevenly unless they fill them, and the crowded SMs finish last.
  const double unevenness = instance.swapped && !request.groups && work.blocks > device.sms
                                ? kUnevenness * work.empty_share
                                : 0;

  const double time =
      shape_factor(plan, request, work) *
      soft_max({
          paced_steps * tensor_time(instance, warpgroups),
          block_steps * warpgroup_time(instance),
          block_steps * kLoadLatency / plan.shared.stages,
          sm_steps * (work.weight_bytes + work.token_bytes) / kSmRate,
          sm_steps * cold_bytes / (instance.swapped ? kSwappedColdSmRate : kUsualColdSmRate),
          l2,
          (work.memory_bytes + kRereadShare * work.reread_bytes) / memory_rate * (1 + unevenness),
      });
  const double energy = kL2EnergyShare * l2;  // traffic draws power, which lowers the clock
  if (request.groups && !request.batched) return time * grouping_factor(plan, work) + energy;
  const double prefetched =
      std::min<double>(plan.choice.prefetch_blocks, work.steps) * cold_bytes * work.blocks;
  const double gain = instance.swapped ? kSwappedPrefetchGain : kUsualPrefetchGain;
  return time + energy - gain * std::min(prefetched / memory_rate, kLongestPrefetch);
}

// Of a block's last tile, which nothing overlaps.
double last_epilogue_time(const Plan& plan, const Workload& work) {
  const Instance& instance = kCatalog[plan.choice.instance];
  const double store = instance.swapped
                           ? kSwappedStorePerResult * instance.tokens() * instance.weights()
                           : kUsualStorePerResult * work.results;
  if (plan.choice.splits == 1) return store * work.blocks_per_sm;
  if (instance.relays)
    return store + kPerRelay * (plan.choice.splits - 1) + kRelayPerStage * plan.schedule.k_blocks;
  const double per_split = instance.swapped ? kSwappedPerSplit : kUsualPerSplit;
  const double exchange =
      kExchangeTime + kExchangePerResult * work.results + per_split * plan.choice.splits +
      (instance.swapped && !instance.gated ? kExchangePerWarpgroup * (instance.warpgroups - 1) : 0);
  return store * work.blocks_per_sm + exchange;
}

// From one tile to the next. Where K is split, the next one takes a new block.
double turnover_time(const Plan& plan, const Workload& work) {
  const Instance& instance = kCatalog[plan.choice.instance];
  if (plan.choice.splits > 1) return kStartTime + last_epilogue_time(plan, work);
  if (plan.shared.has_parcels) return kParcelTurnoverTime;
  return kTurnoverTime + (instance.gated ? kGatePerResult * work.results : 0) +
         (instance.swapped ? kSwappedStorePerResult * instance.tokens() * instance.weights()
                           : kTurnoverPerResult * work.results);
}

double start_time(const Plan& plan, const Workload& work) {
  const Instance& instance = kCatalog[plan.choice.instance];
  const double late_start = instance.swapped ? kSwappedLateStart : kUsualLateStart;
  const double per_further_block =
      instance.swapped && !instance.gated ? kSwappedPerFurtherBlock : kUsualPerFurtherBlock;
  double time = kStartTime + kStartPerStageByte * (work.weight_bytes + work.token_bytes) +
                late_start * (1 - work.free_share) + per_further_block * (work.blocks_per_sm - 1);
  if (plan.choice.pairing != Pairing::none) time += kPairedStart;
  if (instance.swapped && !instance.gated && work.tiles_per_group >= 2) time += kSwappedRereadStart;
  return time;
}

double estimate(const Plan& plan, const Request& request, const DeviceFacts& device) {
  if (kCatalog[plan.choice.instance].decodes()) return estimate_decoding(plan, request, device);
  const Workload work = workload_of(plan, request, device);
  const double turnovers = work.tiles_per_sm / work.blocks_per_sm - 1;
  return start_time(plan, work) + main_loop_time(plan, request, device, work) +
         turnovers * turnover_time(plan, work) + last_epilogue_time(plan, work);
}

// What that estimate misses of wide tiles.
double wide_factor(const Plan& plan, const Request& request) {
  const int fewest_rows = request.gated ? 24 : 48;
  if (plan.claims_tiles && (request.rows_per_group() >= fewest_rows || request.repeated_rows > 0))
    return kClaimedFactor;
  return request.rows_per_group() > 128 ? kWideFactor : kWideFewRowsFactor;
}

}  // namespace

// The estimate above decides whether a tile should be wide, and wide.cpp which one.
std::vector<double> estimate_microseconds(const std::vector<Plan>& plans, const Request& request,
                                          const DeviceFacts& device) {
  const auto is_wide = [](const Plan& plan) { return kCatalog[plan.choice.instance].is_wide(); };
  std::vector<double> times;
  double least = INFINITY, least_wide = INFINITY;
  for (const Plan& plan : plans) {
    times.push_back(estimate(plan, request, device));
    if (!is_wide(plan)) continue;
    least = std::min(least, wide_factor(plan, request) * times.back());
    times.back() = estimate_wide(plan, request, device);
    least_wide = std::min(least_wide, times.back());
  }
  for (size_t i = 0; i < plans.size(); ++i) times[i] *= is_wide(plans[i]) ? least / least_wide : 1;
  return times;
}

}  // namespace gk::plan
