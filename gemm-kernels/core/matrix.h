// Checked tensors, as back ends take them. Strides count elements and are not negative.
#pragma once

#include "core/common.h"
#include "core/scaling.h"

namespace gk {

// A stack of matrices. An absent one has the type `none`.
struct Matrix {
  void* data = nullptr;
  DType type = DType::none;
  int64_t batches = 1, rows = 0, cols = 0;
  int64_t batch_stride = 0, row_stride = 0, col_stride = 0;

  bool operator==(const Matrix&) const = default;
  GK_HOST_DEVICE bool present() const { return type != DType::none; }
  GK_HOST_DEVICE int64_t offset(int64_t batch, int64_t row, int64_t col) const {
    return batch * batch_stride + row * row_stride + col * col_stride;
  }
};

GK_HOST_DEVICE int64_t load_index_at(const Matrix& indices, int64_t offset) {
  return indices.type == DType::i64 ? static_cast<const int64_t*>(indices.data)[offset]
                                    : static_cast<const int32_t*>(indices.data)[offset];
}

GK_HOST_DEVICE int64_t load_index(const Matrix& indices, int64_t row, int64_t col) {
  return load_index_at(indices, indices.offset(0, row, col));
}

// The shift of a scale that covers a whole axis. That axis' stride is 0.
inline constexpr int kWholeAxis = 62;

// Where each element of a Matrix finds its scale. Absent scales have the type `none`.
struct Scales {
  void* data = nullptr;
  DType type = DType::none;
  int row_shift = kWholeAxis, col_shift = kWholeAxis;  // log2 of the block: 0, or 4 to 7
  int64_t batch_stride = 0, row_stride = 0, col_stride = 0;
  // A gate or up view takes every `row_step`th row, from `first_row` on, of what was quantised.
  int64_t first_row = 0, row_step = 1;

  GK_HOST_DEVICE bool present() const { return type != DType::none; }
  GK_HOST_DEVICE int64_t block_of(int64_t row) const {
    return (first_row + row * row_step) >> row_shift;
  }
  GK_HOST_DEVICE int64_t offset(int64_t batch, int64_t row, int64_t col) const {
    return batch * batch_stride + block_of(row) * row_stride + (col >> col_shift) * col_stride;
  }
};

struct Operand {
  Matrix values;
  Scales scales;
};

// What packed weights may have beside their scales. The first two follow the data's columns.
struct Packing {
  Scales zero_points;  // u8, in the scales' blocks: subtracted before the scale is applied
  Matrix order;        // [G, 1, K], i32: the data's column for each of the matrix's; may be wrong
  Scales global_scales = {};  // f32, in blocks of one row, whose strides may be 0
  bool in_fp8 = false;        // products round both sides to e4m3; see ops/gemm/fp8_blocks.h
};

}  // namespace gk
