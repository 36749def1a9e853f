// What every quantiser does once it knows a block's largest magnitude.
#pragma once

#include "device/chunk.cuh"
#include "device/collective.cuh"

namespace gk::cuda {

struct QuantizeTarget {
  Operand out;  // FP8 or int8 values, and fp32 scales
  float amax_floor = kAmaxFloor;
  bool power_of_two = false;

  GK_DEVICE float scale(uint32_t amax_bits) const {
    return scale_for(amax_bits, out.values.type, amax_floor, power_of_two);
  }

  GK_DEVICE bool holds(Place at) const {
    return at.row < out.values.rows && at.col < out.values.cols;
  }

  // Takes the block's place, not an element's.
  GK_DEVICE float* scale_of_block(int64_t batch, int64_t row, int64_t col) const {
    const Scales& scales = out.scales;
    return static_cast<float*>(scales.data) + batch * scales.batch_stride +
           row * scales.row_stride + col * scales.col_stride;
  }
};

// The maximum over the neighbouring lanes whose chunks make up 32, 64 or, at most, 128 columns.
GK_DEVICE uint32_t max_over_columns(uint32_t value, int col_shift) {
  value = larger(value, __shfl_xor_sync(kAllLanes, value, 1));
  value = larger(value, __shfl_xor_sync(kAllLanes, value, 2));
  value = larger(value, __shfl_xor_sync(kAllLanes, value, col_shift > 5 ? 4 : 0));
  return larger(value, __shfl_xor_sync(kAllLanes, value, col_shift > 6 ? 8 : 0));
}

// The largest magnitude in the chunks of a row that a block's threads take in turn from `at` on.
template <class Source>
GK_DEVICE uint32_t amax_to_row_end(const Source& source, Place at, int64_t cols) {
  uint32_t amax = 0;
#pragma unroll 1
  for (; at.col < cols; at.col += blockDim.x * kChunk) {
    amax = larger(amax, source.unpack(source.fetch(at)).amax_bits());
  }
  return amax;
}

template <class Source>
struct QuantizeParams {
  Source source;
  QuantizeTarget target;
  Tiling tiling;
};

}  // namespace gk::cuda
