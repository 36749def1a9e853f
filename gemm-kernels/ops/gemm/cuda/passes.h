// Products made of plain ones into scratch memory, and a pass that applies the epilogue.
#pragma once

#include "ops/gemm/problem.h"

namespace gk::cuda {

void run_in_two_passes(const GemmProblem& problem, Call& call);

// Cuts K into parts whose integer sums fit int32.
void run_in_parts(const GemmProblem& problem, Call& call);

}  // namespace gk::cuda
