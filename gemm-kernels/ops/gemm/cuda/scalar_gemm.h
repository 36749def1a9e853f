// A product in plain fp32 arithmetic, for operands that tensor cores cannot multiply.
#pragma once

#include "core/call.h"
#include "ops/gemm/problem.h"

namespace gk::cuda {

// Takes any strides, types, scales and groups, and is batch-invariant. There is at least one group.
void scalar_gemm(const GemmProblem& problem, Call& call);

}  // namespace gk::cuda
