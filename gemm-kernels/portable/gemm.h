// A product in plain fp32 arithmetic, for operands that tensor cores cannot multiply.
#pragma once

#include "core/call.h"
#include "core/problem.h"

namespace gk::portable {

// Tensor cores add 32 products before a scale can be applied.
inline bool is_needed_for(const Operand& operand) {
  return operand.scales.present() && operand.scales.col_shift == 0;
}

// Takes any strides, types, scales and groups, and is batch-invariant. There is at least one group.
void gemm(const GemmProblem& problem, Call& call);

}  // namespace gk::portable
