#include "plan/cost.h"

#include <algorithm>
#include <cmath>

#include "plan/catalog.h"

namespace gk::plan {

double estimate_microseconds(const Plan& plan, const Request& request, const DeviceFacts& device) {
  const Instance& instance = kCatalog[plan.choice.instance];
  const Schedule& schedule = plan.schedule;
  const double row_tiles =
      request.groups ? std::min(request.groups, request.masked ? request.groups : request.m) *
                           ceil_div(request.expected_rows * 5 / 4, schedule.table.tile_rows)
                     : schedule.table.capacity;
  const double tiles = row_tiles * schedule.col_items * plan.cluster();
  const double per_sm = std::ceil(tiles / device.cluster_sms[plan.cluster()]);
  const double rows = instance.tokens() + instance.weights() -
                      (schedule.pairing == Pairing::weights  ? instance.weights() / 4
                       : schedule.pairing == Pairing::tokens ? instance.tokens() / 4
                                                             : 0);
  const double step =
      std::max({instance.tokens() * instance.weights() / 32.0 + 100, rows * 3.0, 200.0});
  return per_sm *
             (step * ceil_div(schedule.k_blocks, schedule.splits) + 500 +
              (schedule.splits > 1 ? instance.tokens() * instance.weights() / 6.0 : 0)) /
             1700 -
         0.01 * std::min(plan.choice.share, 2);
}

}  // namespace gk::plan
