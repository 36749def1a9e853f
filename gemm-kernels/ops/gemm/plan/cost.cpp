// The constants are microseconds and bytes per microsecond. They are fitted together, for the order
// that they give the plans timed by benchmarks/tune.py, so none is exact by itself.
#include "ops/gemm/plan/cost.h"

#include <algorithm>
#include <cmath>
#include <initializer_list>
#include <numeric>

#include "ops/gemm/plan/catalog.h"
#include "ops/gemm/plan/workload.h"

namespace gk::plan {
namespace {

// What differs between the two orientations.
struct Rates {
  double cold_bytes_per_sm;
  double per_split, per_further_block;
  double late_start;     // lost if the successor cannot start beside this kernel
  double prefetch_gain;  // the share of the prefetched bytes' time that is saved
};
constexpr Rates kUsual = {83.9e3, 0.0791, 0.455, 1.17, 0.683};
constexpr Rates kSwapped = {67.4e3, 0.0637, 0.0698, 1.3, 0.206};

constexpr double kBytesPerSm = 98.2e3;
constexpr double kStartTime = 2.5, kLoadLatency = 1.5;
constexpr double kUsableMemoryShare = 0.895;
// Many SMs ask for the smaller operand at once, and their requests merge.
constexpr double kL2BytesOfLarger = 7.11e6, kL2BytesOfSmaller = 26.1e6;

// Limits that are close together cost more than the greatest of them.
double soft_max(std::initializer_list<double> times) {
  double sum = 0;
  for (const double time : times) sum += time * time * time * time;
  return std::sqrt(std::sqrt(sum));
}

// Of one stage, for a scale on each of wgmma's columns.
double column_scale_time(const Instance& instance) {
  const bool has_them = !instance.swapped && instance.scaling >= Scaling::rows;
  return has_them ? 1.5e-3 * instance.width * instance.scale_sets() : 0;
}

// Of one stage, on the tensor cores.
double tensor_time(const Instance& instance, double warpgroups) {
  return warpgroups * instance.parts * (0.00975 + 1.03e-3 * instance.width) +
         column_scale_time(instance);
}

// Of one stage, for a warpgroup that has the tensor cores to itself.
double warpgroup_time(const Instance& instance) {
  const bool overlaps = instance.in_flight > 1 || instance.scaling == Scaling::none;
  double part = overlaps ? 0.0833 + 1.54e-3 * instance.width : 0.0652 + 1.77e-3 * instance.width;
  if (instance.swapped) part += 0.0224 * instance.warpgroups + 4.51e-4 * instance.width;
  const int scales = instance.swapped ? 1 : instance.weights() / std::gcd(instance.weights(), 128);
  return instance.parts * (part + column_scale_time(instance)) + 0.00935 * scales;
}

// Groups end in partial tiles and leave some SMs with a tile more, and both hurt wide tiles most.
// Pairs are spread evenly over the GPU, which single blocks are not.
double grouping_factor(const Plan& plan, const Workload& work) {
  const Instance& instance = kCatalog[plan.choice.instance];
  double factor = plan.choice.pairing == Pairing::tokens ? 0.944 : 1.0;
  if (!instance.swapped && instance.tokens() * instance.weights() > 128 * 128)
    factor += 0.25 / work.tiles_per_sm;
  return factor;
}

// What the limits below miss.
double shape_factor(const Plan& plan, const Request& request, const Workload& work) {
  const Instance& instance = kCatalog[plan.choice.instance];
  // With few rows, most of such a block's shared memory holds nothing.
  if (!instance.swapped && work.most_rows <= 32) return work.most_rows <= 16 ? 1.25 : 1.04;
  if (instance.swapped) return instance.gated && instance.width >= 64 ? 1.03 : 1.0;
  if (plan.choice.pairing != Pairing::weights) return 1.0;
  // Sharing a narrow tile pays for moving in step only if that leaves its weights one reader.
  if (instance.weights() <= 64 && work.tiles_per_group > 1) return 1.15;
  // Pairs along the rows make for taller tiles, and so for more unused rows.
  const bool is_ragged = request.groups && work.tiles_per_group > 4;
  return is_ragged || (instance.warpgroups > 2 && work.tiles_per_sm > 1) ? 1.02 : 1.0;
}

double main_loop_time(const Plan& plan, const Request& request, const DeviceFacts& device,
                      const Workload& work) {
  const Instance& instance = kCatalog[plan.choice.instance];
  const Rates& rates = instance.swapped ? kSwapped : kUsual;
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
          ? work.l2_token_bytes / kL2BytesOfLarger + work.l2_weight_bytes / kL2BytesOfSmaller
          : work.l2_weight_bytes / kL2BytesOfLarger + work.l2_token_bytes / kL2BytesOfSmaller;

  // Small blocks land on SMs unevenly unless they fill them, and the crowded SMs finish last.
  const double unevenness = instance.swapped && !request.groups && work.blocks > device.sms
                                ? 0.225 * work.empty_share
                                : 0;

  const double time =
      shape_factor(plan, request, work) *
      soft_max({
          paced_steps * tensor_time(instance, warpgroups),
          block_steps * warpgroup_time(instance),
          block_steps * kLoadLatency / plan.shared.stages,
          sm_steps * (work.weight_bytes + work.token_bytes) / kBytesPerSm,
          sm_steps * cold_bytes / rates.cold_bytes_per_sm,
          l2,
          (work.memory_bytes + 0.482 * work.reread_bytes) / memory_rate * (1 + unevenness),
      });
  const double energy = 0.049 * l2;  // traffic draws power, which lowers the clock
  if (request.groups && !request.batched) return time * grouping_factor(plan, work) + energy;
  const double prefetched =
      std::min<double>(plan.choice.prefetch_blocks, work.steps) * cold_bytes * work.blocks;
  return time + energy - rates.prefetch_gain * std::min(prefetched / memory_rate, 3.0);
}

// Of a block's last tile, which nothing overlaps.
double last_epilogue_time(const Plan& plan, const Workload& work) {
  const Instance& instance = kCatalog[plan.choice.instance];
  const Rates& rates = instance.swapped ? kSwapped : kUsual;
  const double store =
      instance.swapped ? 1.74e-4 * instance.tokens() * instance.weights() : 1.42e-4 * work.results;
  if (plan.choice.splits == 1) return store * work.blocks_per_sm;
  const double exchange =
      0.146 + 1.74e-4 * work.results + rates.per_split * plan.choice.splits +
      (instance.swapped && !instance.gated ? 0.5 * (instance.warpgroups - 1) : 0);
  return store * work.blocks_per_sm + exchange;
}

// From one tile to the next. Where K is split, the next one takes a new block.
double turnover_time(const Plan& plan, const Workload& work) {
  const Instance& instance = kCatalog[plan.choice.instance];
  if (plan.choice.splits > 1) return kStartTime + last_epilogue_time(plan, work);
  return 0.0941 + (instance.gated ? 8.77e-5 * work.results : 0) +
         (instance.swapped ? 1.74e-4 * instance.tokens() * instance.weights()
                           : 4.01e-5 * work.results);
}

double start_time(const Plan& plan, const Workload& work) {
  const Instance& instance = kCatalog[plan.choice.instance];
  const Rates& rates = instance.swapped ? kSwapped : kUsual;
  const double per_further_block = (instance.gated ? kUsual : rates).per_further_block;
  double time = kStartTime + 6.93e-6 * (work.weight_bytes + work.token_bytes) +
                rates.late_start * (1 - work.free_share) +
                per_further_block * (work.blocks_per_sm - 1);
  if (plan.choice.pairing != Pairing::none) time += 0.662;
  if (instance.swapped && !instance.gated && work.tiles_per_group >= 2) time += 0.5;
  return time;
}

}  // namespace

double estimate_microseconds(const Plan& plan, const Request& request, const DeviceFacts& device) {
  const Workload work = workload_of(plan, request, device);
  const double turnovers = work.tiles_per_sm / work.blocks_per_sm - 1;
  return start_time(plan, work) + main_loop_time(plan, request, device, work) +
         turnovers * turnover_time(plan, work) + last_epilogue_time(plan, work);
}

}  // namespace gk::plan
