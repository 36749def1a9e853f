// The planner's estimate for wide tiles.
#pragma once

#include "ops/gemm/plan/plan.h"

namespace gk::plan {

double estimate_wide(const Plan& plan, const Request& request, const DeviceFacts& device);

}  // namespace gk::plan
