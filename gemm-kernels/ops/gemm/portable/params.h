// The argument of every portable kernel.
#pragma once

#include "device/schedule.h"
#include "ops/gemm/decoding/params.h"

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

using cuda::ScaleRows;

// A tile's group indexes every batch, so what the groups share has a batch stride of 0.
struct Params {
  Schedule schedule;
  Rows tokens, weights;  // weights that lie as [K, N] have a row for each element of K
  Scales token_scales, weight_scales;
  Scales column_scales;  // the weights' scales, if the epilogue applies them
  ScaleRows token_scale_rows, weight_scale_rows;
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
  RowGate gate;
  Matrix parts;  // [splits, M, N], if K is split
  decoding::Params decoding;

  // Tiles see a gate's rows and the up projection's by turns. Past the end, this is the last row.
  GK_HOST_DEVICE int weight_row(int col) const {
    col = smaller(col, weights.count - 1);
    return gate.step == 1 ? gate.row_of(col >> 1, col & 1) : col;
  }
};

}  // namespace gk::portable
