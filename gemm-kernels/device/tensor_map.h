// Tensor maps, which tell Hopper's copy engine how a tensor lies and which boxes to move.
#pragma once

#include <cuda.h>

#include <initializer_list>

#include "core/matrix.h"

namespace gk::cuda {

// In elements. The first axis is contiguous, and the others' strides are multiples of 16 bytes.
struct MapAxis {
  int64_t size;
  int64_t stride = 1;
  int box = 1;
};

// Up to five axes, the fastest first. Loads fill what lies beyond them with zeros.
CUtensorMap tensor_map(void* data, DType type, std::initializer_list<MapAxis> axes,
                       CUtensorMapSwizzle swizzle,
                       CUtensorMapL2promotion promotion = CU_TENSOR_MAP_L2_PROMOTION_NONE);

inline constexpr int kOperandRowBytes = 128;

// For wgmma's operands: boxes of `box_rows` swizzled rows of kOperandRowBytes, found by a
// `ptx::Box`. The matrix `is_loadable`.
CUtensorMap operand_map(const Matrix& matrix, int box_rows);

// Likewise for the bytes of packed weights, in rows of 64 or 128.
CUtensorMap codes_map(const Matrix& bytes, int box_rows, int box_bytes);

// For `ptx::store_corner`, in swizzled boxes of 64 such rows. The matrix `is_loadable`, and its
// rows are whole multiples of 16 bytes.
CUtensorMap corner_map(const Matrix& matrix);

}  // namespace gk::cuda
