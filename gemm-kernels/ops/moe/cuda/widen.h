#pragma once

#include "ops/moe/problem.h"

namespace gk::cuda {

// An equal layer whose packed experts have x's type.
MoeProblem widened(const MoeProblem& problem, Call& call);

}  // namespace gk::cuda
