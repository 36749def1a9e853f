// The ways to attend, between which dispatch.cpp chooses.
#pragma once

#include "ops/attention/cuda/decode_params.h"

namespace gk::cuda {

void attend_without_tensor_cores(const PagedAttentionProblem& problem, Call& call);

using DecodeKernel = void (*)(DecodeParams);

// `shape` counts within kWarpShapes.
DecodeKernel warp_kernel_for_16_bits(DType cache, int shape);
DecodeKernel warp_kernel_for_fp8(DType cache, int shape);

// For Hopper, and queries of the cache's type. `shape` counts within kWarpgroupShapes.
DecodeKernel warpgroup_kernel(DType cache, int shape);

// Finishes the jobs that a decode kernel has cut.
void join_parts(const DecodeParams& params, const Call& call);

}  // namespace gk::cuda
