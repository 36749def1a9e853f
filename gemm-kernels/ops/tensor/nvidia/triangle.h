#pragma once

#include "ops/tensor/libraries.h"

namespace gk::cuda {

// Clears all but that triangle of each square `a`, where potrf leaves the input or its scratch.
void keep_triangle(const tensor::SolverProblem& problem, Call& call);

}  // namespace gk::cuda
