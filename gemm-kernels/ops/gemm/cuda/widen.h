#pragma once

#include "ops/gemm/problem.h"

namespace gk::cuda {

// An equal product with no packed operand: packed weights get the type of a plain `a`, and
// integers become int8.
GemmProblem widened(const GemmProblem& problem, Call& call);

}  // namespace gk::cuda
