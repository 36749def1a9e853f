#include "ops/gemm/plan/workload.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "ops/gemm/plan/catalog.h"

namespace gk::plan {
namespace {

// The groups' sizes are on the device, so these stand for them.
struct GroupSizes {
  double groups = 1;  // that have rows
  double total_rows;
  std::array<int64_t, 8> rows;  // rising, and equally likely

  explicit GroupSizes(const Request& request) : total_rows(request.m) {
    rows.fill(request.m);
    if (request.batched || request.k_groups) {
      groups = std::max(request.groups, request.k_groups);
      total_rows *= groups;
    } else if (request.groups) {
      total_rows = double(request.groups) * std::max(request.expected_rows, 1);
      if (!request.masked) total_rows = std::min<double>(total_rows, request.m);
      // Rows fall on groups at random, and real routers make a few groups far more popular than
      // the rest: the logarithm of their popularity varies by this much.
      constexpr double kSkew = 0.35;
      groups = request.groups * -std::expm1(-total_rows / request.groups);
      const double mean = total_rows / groups, chance = std::sqrt(std::max(mean - 1, 0.0));
      const double spread = std::hypot(kSkew, chance / mean);
      constexpr double kOctiles[] = {-1.53, -0.89, -0.49, -0.16, 0.16, 0.49, 0.89, 1.53};
      for (int i = 0; i < 8; ++i)
        rows[i] = std::clamp<int64_t>(
            std::llround(mean * std::exp(spread * (kOctiles[i] - spread / 2))), 1, request.m);
    }
  }

  template <class Count>
  double sum_of(Count count) const {
    double sum = 0;
    for (const int64_t each : rows) sum += count(each);
    return sum * groups / rows.size();
  }
};

}  // namespace

Workload workload_of(const Plan& plan, const Request& request, const DeviceFacts& device) {
  const Instance& instance = kCatalog[plan.choice.instance];
  const Schedule& schedule = plan.schedule;
  const GroupSizes sizes(request);
  const int64_t tile_rows = schedule.table.tile_rows, warpgroups = instance.warpgroups;
  const double weight_sharers = schedule.pairing == Pairing::weights ? 2 : 1;
  const double token_sharers = schedule.pairing == Pairing::tokens ? 2 : 1;
  const double row_tiles = sizes.sum_of([&](int64_t rows) { return ceil_div(rows, tile_rows); });
  const double items = row_tiles * schedule.col_items;

  Workload work;
  work.steps =
      ceil_div(ceil_div(schedule.k_blocks, schedule.splits), std::max(request.k_groups, 1));
  work.most_rows = sizes.rows.back();
  work.tiles_per_group = row_tiles / sizes.groups;

  const int fits =
      std::clamp(device.shared_bytes_per_sm / (plan.shared.total + kReservedSharedBytes), 1,
                 instance.blocks_per_sm);
  const double side_by_side = device.cluster_sms[plan.cluster()] / plan.cluster();
  const double at_once = std::min<double>(schedule.clusters, side_by_side);
  work.tiles_per_sm = std::ceil(items / at_once - 1e-9);
  work.mean_tiles = items / std::min(at_once, items);
  work.blocks_per_sm = std::min({work.tiles_per_sm, std::ceil(schedule.clusters / side_by_side),
                                 double(schedule.splits > 1 ? fits : plan.choice.resident)});
  work.blocks = plan.cluster() *
                std::min({items, double(schedule.clusters), side_by_side * work.blocks_per_sm});
  work.free_share = std::clamp(fits * device.sms / work.blocks - 1, 0.0, 1.0);
  work.empty_share = std::max(1 - work.blocks / (fits * side_by_side * plan.cluster()), 0.0);

  if (instance.swapped) {
    work.mean_warpgroups = work.most_warpgroups = warpgroups;
    work.results = std::min<int64_t>(instance.tokens(), round_up<int64_t>(sizes.rows.back(), 8));
  } else {
    // A pair moves at the pace of its first block.
    const auto busy = [&](int64_t rows) {
      return rows / tile_rows * warpgroups +
             std::min(warpgroups, ceil_div<int64_t>(rows % tile_rows, 64));
    };
    work.mean_warpgroups = sizes.sum_of(busy) / row_tiles;
    work.most_warpgroups = std::min(warpgroups, ceil_div<int64_t>(sizes.rows.back(), 64));
    work.results = 64 * work.mean_warpgroups;
  }
  work.results *= instance.weights();

  // A box of tokens runs on into the next group, but stops at the operand's end.
  const double loaded_rows = request.groups ? std::min(instance.tokens(), request.m)
                                            : sizes.total_rows / (row_tiles * weight_sharers);
  const double used_columns = request.n / (token_sharers * schedule.col_items * instance.columns());
  work.token_bytes = loaded_rows * kStageBytesOfK;
  work.weight_bytes = used_columns * instance.weights() * kStageBytesOfK;
  const double stages = items * plan.cluster() * work.steps;
  work.l2_weight_bytes = stages * work.weight_bytes / weight_sharers;
  work.l2_token_bytes = stages * work.token_bytes / token_sharers;
  const double row_bytes =
      double(request.k) * size_of(request.token_type) / std::max(request.k_groups, 1);
  const double weight_rows = sizes.groups * request.n * (instance.gated ? 2 : 1);
  work.memory_bytes =
      (weight_rows + sizes.total_rows) * row_bytes + 2 * sizes.total_rows * request.n;
  // A gather saves writing a sorted copy, and most of reading it.
  if (instance.can_gather()) work.memory_bytes -= 1.5 * request.repeated_rows * row_bytes;
  work.reread_bytes =
      plan.weights_read_once ? (work.tiles_per_group - 1) * weight_rows * row_bytes : 0;
  return work;
}

}  // namespace gk::plan
