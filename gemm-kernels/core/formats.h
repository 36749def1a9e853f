// Integer and packed element types: what their codes mean, and how results are rounded to them.
#pragma once

#include <cmath>
#include <limits>

#include "core/matrix.h"

namespace gk {

GK_HOST_DEVICE constexpr bool is_packed(DType type) {
  return TypeColumn<&TypeRow::is_packed>::of(type);
}

GK_HOST_DEVICE constexpr bool is_four_bit(DType type) {
  return TypeColumn<&TypeRow::is_four_bit>::of(type);
}

// The weights that plain floats meet as they are.
constexpr bool is_packed_weight(DType type) { return type_row(type).is_packed_weight; }

// log2 of the elements in a byte.
GK_HOST_DEVICE constexpr int packing_shift(DType type) {
  return TypeColumn<&TypeRow::packing_shift>::of(type);
}

// Of a packed type. Elements fill each byte from its least significant bit.
GK_HOST_DEVICE int load_code(const void* data, DType type, int64_t index) {
  const int shift = packing_shift(type), bits = 8 >> shift;
  const int byte = static_cast<const uint8_t*>(data)[index >> shift];
  return byte >> (index * bits & 7) & ((1 << bits) - 1);
}

// Whether each row of a packed matrix is contiguous, and begins a byte.
inline bool has_rows_of_bytes(const Matrix& m) {
  const int per_byte = 1 << packing_shift(m.type);
  return (m.col_stride == 1 || m.cols == 1) && (m.rows == 1 || m.row_stride % per_byte == 0) &&
         (m.batches == 1 || m.batch_stride % per_byte == 0);
}

constexpr bool is_e2m1(DType type) { return type == DType::e2m1 || type == DType::nvfp4; }

constexpr float value_of_code(DType type, int code) { return type_row(type).levels[code]; }

// The column of the data that holds column `col` of the matrix.
GK_HOST_DEVICE int64_t stored_column(const Matrix& order, int64_t batch, int64_t col) {
  if (!order.present()) return col;
  const int64_t stored = static_cast<const int32_t*>(order.data)[order.offset(batch, 0, col)];
  return larger<int64_t>(smaller(stored, order.cols - 1), 0);
}

GK_HOST_DEVICE float zero_point_at(const Scales& points, int64_t batch, int64_t row, int64_t col) {
  if (!points.present()) return 0.0f;
  return static_cast<const uint8_t*>(points.data)[points.offset(batch, row, col)];
}

// Rounds to nearest even and saturates. NaN becomes 0.
template <class Integer, class Real>
GK_HOST_DEVICE Integer round_to_integer(Real value) {
  constexpr Real kLeast = std::numeric_limits<Integer>::min();
  constexpr Real kMost = std::numeric_limits<Integer>::max();
  return value == value ? Integer(std::rint(larger(smaller(value, kMost), kLeast))) : 0;
}

}  // namespace gk
