// A product in plain fp32 arithmetic, for operands that tensor cores cannot multiply.
#pragma once

#include "core/call.h"
#include "core/formats.h"
#include "ops/gemm/integers.h"

namespace gk::cuda {

// Tensor cores add 32 products before a scale can be applied.
inline bool needs_scalar_gemm(const Operand& operand) {
  return operand.scales.present() && operand.scales.col_shift == 0;
}

// Of integers, only int8 has a tensor-core kernel for scales that change along K.
inline bool needs_scalar_gemm(const GemmProblem& problem) {
  const bool is_unsigned = problem.a.values.type == DType::u8 || problem.b.values.type == DType::u8;
  return needs_scalar_gemm(problem.a) || needs_scalar_gemm(problem.b) ||
         (is_unsigned && !sums_in_integers(problem));
}

// Takes any strides, types, scales and groups, and is batch-invariant. There is at least one group.
void scalar_gemm(const GemmProblem& problem, Call& call);

}  // namespace gk::cuda
