#pragma once

#include "ops/tensor/libraries.h"

namespace gk::cuda {

// The addresses of each `a`, and then of each `b` or tau, in the workspace, for a batched form.
void** list_addresses(const tensor::SolverProblem& problem, Call& call);

}  // namespace gk::cuda
