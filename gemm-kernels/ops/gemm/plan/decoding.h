// What the planner knows of the instances that decode 4-bit weights.
#pragma once

#include "ops/gemm/plan/plan.h"

namespace gk::plan {

// The fastest first; see hopper/decoders.cuh.
enum class Decoding { whole, fused, e2m1, lookup };

Decoding decoding_for(const Request& request);

// Whether the streamed kernel is faster, and whether a decoded copy is.
bool has_too_few_rows_to_decode(const Request& request);
bool has_too_many_rows_to_decode(const Request& request);

double estimate_decoding(const Plan& plan, const Request& request, const DeviceFacts& device);

}  // namespace gk::plan
