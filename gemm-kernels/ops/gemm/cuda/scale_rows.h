// Scales or zero points with their strides in bytes, for kernels that load them as they go.
#pragma once

#include "core/matrix.h"

namespace gk::cuda {

struct ScaleRows {
  const char* data;  // null if they are absent
  int64_t batch_bytes;
  uint32_t row_bytes, col_bytes;
  int32_t col_shift, row_shift;

  static ScaleRows of(const Scales& scales) {
    if (!scales.present()) return {};
    const int size = size_of(scales.type);
    return {static_cast<const char*>(scales.data), scales.batch_stride * size,
            uint32_t(scales.row_stride * size),    uint32_t(scales.col_stride * size),
            smaller(scales.col_shift, 31),         smaller(scales.row_shift, 31)};
  }
};

}  // namespace gk::cuda
