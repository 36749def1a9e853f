// Turns integer and packed operands into what a product reads, or into floats.
#pragma once

#include "core/call.h"
#include "core/problem.h"

namespace gk::cuda {

// Writes the values that `x`, of an integer or packed type, stands for. `out` is not empty.
void decode(const Operand& x, const Packing& packing, const Matrix& out, const Call& call);

// The same, into the workspace.
Matrix decoded_copy(const Operand& x, const Packing& packing, DType type, Call& call);

// An equal product with no packed operand: 4-bit weights get the type of a plain `a`, and
// integers become int8.
GemmProblem widened(const GemmProblem& problem, Call& call);

// An equal layer whose 4-bit experts have x's type.
MoeProblem widened(const MoeProblem& problem, Call& call);

}  // namespace gk::cuda
