// Copies of operands whose layout a product cannot read.
#pragma once

#include "core/call.h"
#include "core/matrix.h"

namespace gk::cuda {

// Takes workspace for a matrix with a unit column stride, whose other strides are multiples of 16
// elements.
inline Matrix take_matrix(DType type, int64_t batches, int64_t rows, int64_t cols, Call& call) {
  const int64_t row_stride = round_up<int64_t>(cols, 16);
  void* data = call.take(batches * rows * row_stride * size_of(type));
  return {data, type, batches, rows, cols, rows * row_stride, row_stride, 1};
}

// Copies `source`, whose elements have up to four bytes, into a matrix from `take_matrix`.
Matrix packed_copy(const Matrix& source, Call& call);

}  // namespace gk::cuda
