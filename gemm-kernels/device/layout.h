// Questions about how a matrix lies in memory.
#pragma once

#include "core/formats.h"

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

// Whether rows can be accessed in aligned pieces of `bytes`, the last piece included.
inline bool has_whole_pieces(const Matrix& matrix, int bytes) {
  return has_aligned_rows(matrix, bytes) && matrix.cols * size_of(matrix.type) % bytes == 0;
}

// Whether our tensor-core kernels can read this operand as it lies.
inline bool is_loadable(const Matrix& matrix) {
  constexpr int64_t kStrideLimit = int64_t{1} << 40;  // of a tensor map, in bytes
  const auto in_range = [&](int64_t stride, int64_t size) {
    return size == 1 || (stride > 0 && stride < kStrideLimit / size_of(matrix.type));
  };
  return has_aligned_rows(matrix, 16) && in_range(matrix.row_stride, matrix.rows) &&
         in_range(matrix.batch_stride, matrix.batches);
}

// Kernels index everything by group, so what the groups share must not move with it.
template <class View>
View shared_by_groups(View view, bool shared) {
  if (shared) view.batch_stride = 0;
  return view;
}

inline Matrix transposed(const Matrix& m) {
  return {m.data, m.type, m.batches, m.cols, m.rows, m.batch_stride, m.col_stride, m.row_stride};
}

// The bytes of a packed matrix that `has_rows_of_bytes`.
inline Matrix bytes_of(const Matrix& m) {
  const int shift = packing_shift(m.type);
  return {m.data,
          DType::u8,
          m.batches,
          m.rows,
          ceil_div(m.cols, int64_t{1} << shift),
          m.batch_stride >> shift,
          m.row_stride >> shift,
          1};
}

}  // namespace gk::cuda
