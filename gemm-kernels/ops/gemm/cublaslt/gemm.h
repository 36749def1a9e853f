// Dense and batched products of plain floats, on cuBLASLt.
#pragma once

#include "core/call.h"
#include "ops/gemm/problem.h"

namespace gk::cublaslt {

inline constexpr char kPlanName[] = "cublaslt";

// Whether cuBLASLt can write `out` itself, with one rounding. If not, `gemm` takes a second pass.
bool fuses_epilogue(const GemmProblem& problem);

// M, N and K are positive.
void gemm(const GemmProblem& problem, Call& call);

}  // namespace gk::cublaslt
