// The constants are microseconds and bytes per microsecond. They are fitted together, for the order
// that they give the plans timed by benchmarks/tune.py, so none is exact by itself.
#include "plan/cost.h"

#include <algorithm>
#include <cmath>
#include <initializer_list>
#include <numeric>

#include "plan/catalog.h"
#include "plan/workload.h"

namespace gk::plan {
namespace {

// What differs between the two orientations.
struct Rates {
  double cold_bytes_per_sm;
  double per_split, per_further_block;
  double late_start;     // lost if the successor cannot start beside this kernel
  double prefetch_gain;  // the share of the prefetched bytes' time that is saved
};
constexpr Rates kUsual = {106e3, 0.0672, 0.41, 1.37, 0.684};
constexpr Rates kSwapped = {70.4e3, 0.0487, 0.365, 1.8, 0.15};

constexpr double kBytesPerSm = 95.8e3;
constexpr double kLoadLatency = 1.6;
constexpr double kUsableMemoryShare = 0.895;
// Many SMs ask for the smaller operand at once, and their requests merge.
constexpr double kL2BytesOfLarger = 6.37e6, kL2BytesOfSmaller = 33.9e6;

// Limits that are close together cost more than the greatest of them.
double soft_max(std::initializer_list<double> times) {
  double sum = 0;
  for (const double time : times) sum += time * time * time * time;
  return std::sqrt(std::sqrt(sum));
}

// Of one stage, for a scale on each of wgmma's columns.
double column_scale_time(const Instance& instance) {
  const bool has_them = !instance.swapped && instance.scaling >= Scaling::rows;
  return has_them ? 1.51e-3 * instance.width * instance.scale_sets() : 0;
}

// Of one stage, on the tensor cores.
double tensor_time(const Instance& instance, double warpgroups) {
  return warpgroups * instance.parts * (0.0107 + 1e-3 * instance.width) +
         column_scale_time(instance);
}

// Of one stage, for a warpgroup that has the tensor cores to itself.
double warpgroup_time(const Instance& instance) {
  const bool overlaps = instance.in_flight > 1 || instance.scaling == Scaling::none;
  double part = overlaps ? 0.0788 + 1.7e-3 * instance.width : 0.105 + 1.56e-3 * instance.width;
  if (instance.swapped) part += 0.0178 * instance.warpgroups + 4.51e-4 * instance.width;
  const int scales = instance.swapped ? 1 : instance.weights() / std::gcd(instance.weights(), 128);
  return instance.parts * (part + column_scale_time(instance)) + 0.01 * scales;
}

// Groups end in partial tiles and leave some SMs with a tile more, and both hurt wide tiles most.
// Pairs are spread evenly over the GPU, which single blocks are not.
double grouping_factor(const Plan& plan, const Workload& work) {
  const Instance& instance = kCatalog[plan.choice.instance];
  double factor = plan.choice.pairing == Pairing::tokens ? 0.955 : 1.0;
  if (!instance.swapped && instance.tokens() * instance.weights() > 128 * 128)
    factor += 0.268 / work.tiles_per_sm + (work.tiles_per_group > 8 ? 0.178 : 0);
  return factor;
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

  const double time = soft_max({
      paced_steps * tensor_time(instance, warpgroups),
      block_steps * warpgroup_time(instance),
      block_steps * kLoadLatency / plan.shared.stages,
      sm_steps * (work.weight_bytes + work.token_bytes) / kBytesPerSm,
      sm_steps * cold_bytes / rates.cold_bytes_per_sm,
      l2,
      work.memory_bytes / memory_rate,
  });
  const double energy = 0.049 * l2;  // traffic draws power, which lowers the clock
  if (request.groups && !request.batched) return time * grouping_factor(plan, work) + energy;
  const double prefetched =
      std::min<double>(plan.choice.prefetch_blocks, work.steps) * cold_bytes * work.blocks;
  return time + energy - rates.prefetch_gain * std::min(prefetched / memory_rate, 3.0);
}

double epilogue_time(const Plan& plan, const Workload& work) {
  const Instance& instance = kCatalog[plan.choice.instance];
  const double swapped = 1.71e-4 * instance.tokens() * instance.weights();
  // All but the last overlap the other warpgroups' products in part.
  const double earlier = 0.123 + (instance.swapped ? swapped : 4.23e-5 * work.results) +
                         (instance.gated ? 9.54e-5 * work.results : 0);
  const double last = instance.swapped ? swapped : 1.5e-4 * work.results;
  return earlier * (work.tiles_per_sm / work.blocks_per_sm - 1) + last * work.blocks_per_sm;
}

double fixed_time(const Plan& plan, const Workload& work) {
  const Rates& rates = kCatalog[plan.choice.instance].swapped ? kSwapped : kUsual;
  double time = 2.5 + 6.44e-6 * (work.weight_bytes + work.token_bytes) +
                rates.late_start * (1 - work.free_share) +
                rates.per_further_block * (work.blocks_per_sm - 1);
  if (plan.choice.pairing != Pairing::none) time += 0.648;
  if (plan.choice.splits > 1)
    time += 0.15 + 1.88e-4 * work.results + rates.per_split * plan.choice.splits;
  return time;
}

}  // namespace

double estimate_microseconds(const Plan& plan, const Request& request, const DeviceFacts& device) {
  const Workload work = workload_of(plan, request, device);
  return main_loop_time(plan, request, device, work) + epilogue_time(plan, work) +
         fixed_time(plan, work);
}

}  // namespace gk::plan
