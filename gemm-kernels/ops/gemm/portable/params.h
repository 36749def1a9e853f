// The argument of every portable kernel.
#pragma once

#include "device/schedule.h"
#include "ops/gemm/problem.h"

namespace gk::portable {

// Rows of bytes, whatever the type. Each begins at a multiple of 16.
struct Rows {
  const char* data;
  int64_t batch_bytes, row_bytes;
  int32_t count, bytes;
  DType type;

  GK_HOST_DEVICE const char* at(int batch, int row) const {
    return data + batch * batch_bytes + row * row_bytes;
  }
};

// Scales with their strides in bytes, for the streamed kernel.
struct ScaleRows {
  const char* data;
  int64_t batch_bytes;
  uint32_t row_bytes, col_bytes;
  int32_t col_shift, row_shift;
};

// A tile's group indexes every batch, so what the groups share has a batch stride of 0.
struct Params {
  Schedule schedule;
  Rows tokens, weights;  // weights that lie as [K, N] have a row for each element of K
  Scales token_scales, weight_scales;
  Scales column_scales;  // the weights' scales, if the epilogue applies them
  ScaleRows token_scale_rows, weight_scale_rows, zero_points;  // without data if absent
  Matrix out, c, bias;
  float alpha, beta;
  Activation activation;
  int32_t k;
  int32_t prefetch_slices, stagger_cycles;
  int32_t zero;  // which the compiler cannot know
  bool counts_bits;
  bool vectors;  // out can be written four elements at a time
  bool weights_read_once;
  bool schedule_is_early;  // it may be read before the predecessor has finished
  float levels[16];        // of 4-bit codes
};

}  // namespace gk::portable
