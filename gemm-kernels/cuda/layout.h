// Questions about how a matrix lies in memory.
#pragma once

#include "core/problem.h"

namespace gk::cuda {

// Whether every row is contiguous and starts at a multiple of `bytes`.
inline bool has_aligned_rows(const Matrix& matrix, int bytes) {
  const auto is_aligned = [&](int64_t count, int64_t stride) {
    return count == 1 || stride * size_of(matrix.type) % bytes == 0;
  };
  return (matrix.col_stride == 1 || matrix.cols == 1) &&
         reinterpret_cast<uintptr_t>(matrix.data) % bytes == 0 &&
         is_aligned(matrix.rows, matrix.row_stride) &&
         is_aligned(matrix.batches, matrix.batch_stride);
}

inline Matrix transposed(const Matrix& m) {
  return {m.data, m.type, m.batches, m.cols, m.rows, m.batch_stride, m.col_stride, m.row_stride};
}

}  // namespace gk::cuda
