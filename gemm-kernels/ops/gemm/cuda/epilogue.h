// A product's epilogue as a kernel of its own.
#pragma once

#include "core/call.h"
#include "ops/gemm/problem.h"

namespace gk::cuda {

// `sums` is a @ b.T, like `problem.out` in shape, or absent if K is 0. In fp32 it includes the
// operands' scales. In int32 it does not, and its batches repeat for each part of K.
void apply_epilogue(const GemmProblem& problem, const Matrix& sums, Call& call);

}  // namespace gk::cuda
