// Turns integer and packed operands into what a product reads, or into floats.
#pragma once

#include "core/call.h"
#include "core/matrix.h"

namespace gk::cuda {

// Writes the values that `x`, of an integer or packed type, stands for. `out` is not empty.
void decode(const Operand& x, const Packing& packing, const Matrix& out, const Call& call);

// The same, into the workspace.
Matrix decoded_copy(const Operand& x, const Packing& packing, DType type, Call& call);

// Likewise, as the weights of a product of plain floats. 16-bit ones keep their global scales as
// scales, for the epilogue, so that those cannot take them out of range.
Operand decoded_weights(const Operand& x, Packing packing, DType type, Call& call);

}  // namespace gk::cuda
