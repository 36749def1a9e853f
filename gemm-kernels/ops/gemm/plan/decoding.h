// What the planner knows of the kernels that decode packed weights for many rows.
#pragma once

#include "ops/gemm/plan/plan.h"

namespace gk::plan {

// See decoding/decoders.cuh and decoding/fp8_feed.cuh.
enum class Decoding {
  whole,
  fused,
  mxfp4,
  nvfp4,
  integers,
  other_levels,
  fp8_known,
  fp8_computed,
};

Decoding decoding_for(const Request& request);

// Whether the streamed kernel is faster than Hopper's.
bool has_too_few_rows_to_decode(const Request& request);

double estimate_decoding(const Plan& plan, const Request& request, const DeviceFacts& device);

}  // namespace gk::plan
