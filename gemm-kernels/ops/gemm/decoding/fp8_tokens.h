#pragma once

#include "core/call.h"
#include "core/matrix.h"

namespace gk::decoding {

// Quantises each row of `tokens`, whose rows are whole pieces of 16 bytes, with a scale of its own.
// The result's columns are padded to whole blocks, and lie in the order that fp8_feed.cuh needs.
Operand cast_tokens(const Matrix& tokens, Call& call);

}  // namespace gk::decoding
