// One call of cuBLASLt, on matrices that it can address as they are.
#pragma once

#include <optional>

#include "core/call.h"
#include "core/matrix.h"

namespace gk::cublaslt {

// The distance between rows, if each is contiguous and none overlaps the next.
std::optional<int64_t> row_pitch(const Matrix& matrix);

// cuBLASLt cannot be told how a bias is aligned, and its widest loads take this many bytes.
constexpr int kBiasAlignment = 16;

// For each batch, out = alpha * a @ b.T + bias + beta * c. `out` and `c` have a row pitch, and each
// operand or its transpose has one. `c` and a contiguous, aligned `bias` have the type of `out`,
// or are absent.
struct Matmul {
  Matrix a, b, out, c, bias;
  float alpha = 1.0f, beta = 0.0f;
};

// False, with nothing done, if cuBLASLt has no algorithm for it. A dry run gives the same answer.
bool run(const Matmul& matmul, Call& call);

}  // namespace gk::cublaslt
