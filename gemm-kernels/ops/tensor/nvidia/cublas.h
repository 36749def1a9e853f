#pragma once

#include "ops/tensor/libraries.h"

namespace gk::cuda {

// For a problem that `suits_cublas`. Only getrf writes `status`.
void solve_through_cublas(const tensor::SolverProblem& problem, Call& call);

}  // namespace gk::cuda
