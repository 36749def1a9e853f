#include "ops/gemm/plan/wide.h"

#include <algorithm>
#include <cmath>

#include "ops/gemm/plan/catalog.h"
#include "ops/gemm/plan/cost_constants.h"
#include "ops/gemm/plan/workload.h"

namespace gk::plan {
namespace {

using namespace cost;

double soft_max(double first, double second) {
  return std::pow(std::pow(first, 6) + std::pow(second, 6), 1.0 / 6);
}

// Of one stage of a whole tile.
double stage_time(const Plan& plan) {
  const Instance& instance = kCatalog[plan.choice.instance];
  const double tensor = kWideTensorPerColumn * instance.warpgroups * instance.weights();
  const double part = instance.in_flight > 1
                          ? kWideOverlappedPart + kWideOverlappedPerColumn * instance.width
                          : kWideSerialPart + kWideSerialPerColumn * instance.width;
  const double loads = instance.stage_bytes() / kWideSmRate;
  const double reads = instance.warpgroups * instance.parts * (64 + instance.width) *
                       kStageBytesOfK / kWideSharedMemoryRate;
  const double time = soft_max(soft_max(tensor, instance.parts * part), soft_max(loads, reads));
  return time + kWidePerScale * instance.weight_scales();
}

// What is left of a stage's time where warpgroups have no rows. Blocks that claim their tiles share
// that gain evenly.
double busy_share(const Plan& plan, const Workload& work) {
  const Instance& instance = kCatalog[plan.choice.instance];
  const double busy = work.tiles_per_sm == 1 ? work.most_warpgroups : work.mean_warpgroups;
  double gain = instance.halves_tiles() ? kHalfTileGain : kIdleWarpgroupGain;
  if (!plan.claims_tiles && busy < work.most_warpgroups) gain *= kUnclaimedGainShare;
  return 1 - gain * (1 - busy / instance.warpgroups);
}

}  // namespace

double estimate_wide(const Plan& plan, const Request& request, const DeviceFacts& device) {
  const Instance& instance = kCatalog[plan.choice.instance];
  const Workload work = workload_of(plan, request, device);
  // A last wave that is partly empty runs at a higher clock.
  double tiles = work.tiles_per_sm - kEmptyWaveGain * (work.tiles_per_sm - work.mean_tiles);
  if (plan.claims_tiles && work.tiles_per_sm > 1) tiles = work.mean_tiles + kClaimedTail;
  const double turnover =
      kWideTurnover + (instance.gated ? kWideGatePerResult : kWidePerResult) * work.results;
  const double cold_loads = work.weight_bytes / work.tiles_per_group / kWideColdSmRate;
  const double stage = soft_max(stage_time(plan) * busy_share(plan, work), cold_loads);
  const double products = tiles * work.steps * stage + (tiles - 1) * turnover;

  const double bytes = work.memory_bytes + kWideRereadShare * work.reread_bytes;
  const double memory = bytes / (kWideMemoryShare * device.memory_bytes_per_us);
  // Traffic draws power, which lowers the clock of long products.
  const double energy = (work.l2_weight_bytes + work.l2_token_bytes) / kWideL2EnergyRate *
                        products / (products + kTimeToPowerLimit);

  double ends = kWideStart + kWideLastPerResult * work.results;
  if (plan.choice.pairing != Pairing::none) ends += kWidePairedStart;
  if (plan.choice.splits > 1)
    ends += kWideExchangePerResult * work.results + kWidePerSplit * plan.choice.splits;
  return ends + soft_max(products, memory) + energy;
}

}  // namespace gk::plan
