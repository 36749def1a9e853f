#pragma once

#include "ops/tensor/libraries.h"

namespace gk::cuda {

// cuSOLVER takes these too.
constexpr int kLower = 0;       // CUBLAS_FILL_MODE_LOWER
constexpr int kUpper = 1;       // CUBLAS_FILL_MODE_UPPER
constexpr int kAsIs = 0;        // CUBLAS_OP_N
constexpr int kTransposed = 1;  // CUBLAS_OP_T
constexpr int kLeft = 0;        // CUBLAS_SIDE_LEFT

// For a problem that `suits_cublas`. Only getrf writes `status`.
void solve_through_cublas(const tensor::SolverProblem& problem, Call& call);

}  // namespace gk::cuda
