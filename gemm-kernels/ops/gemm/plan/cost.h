#pragma once

#include "ops/gemm/plan/plan.h"

namespace gk::plan {

// The time of one call in a run of like calls whose weights are not in L2.
std::vector<double> estimate_microseconds(const std::vector<Plan>& plans, const Request& request,
                                          const DeviceFacts& device);

}  // namespace gk::plan
