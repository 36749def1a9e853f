// A product's epilogue as a kernel of its own.
#pragma once

#include "core/call.h"
#include "core/problem.h"

namespace gk::cuda {

// `sums` is a @ b.T, like `problem.out` in shape, or absent if K is 0. Its type is int32 for an
// int32 result, and otherwise fp32.
void apply_epilogue(const GemmProblem& problem, const Matrix& sums, Call& call);

}  // namespace gk::cuda
