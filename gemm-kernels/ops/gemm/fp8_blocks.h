// The arithmetic of 4-bit weights that are multiplied in FP8, which is the same on every back end.
//
// Each 128 stored columns of a row have one factor, which multiplies their sums. A weight is its
// level, times its scale over that factor, rounded to e4m3.
#pragma once

#include "core/matrix.h"

namespace gk {

inline constexpr int kFp8BlockShift = 7, kFp8Block = 1 << kFp8BlockShift;

// If so, that scale is the factor, and integer levels stay exact.
GK_HOST_DEVICE bool has_one_scale_in_block(int col_shift) { return col_shift >= kFp8BlockShift; }

// Otherwise it is the least power of two that no scale exceeds, so that dividing rounds nothing.
GK_HOST_DEVICE float block_factor(uint32_t amax_bits) {
  if (amax_bits >= 0x7f800000u) return float_of(0x7fc00000u);
  return float_of(larger(smaller((amax_bits + 0x007fffffu) >> 23, 253u), 1u) << 23);
}

GK_HOST_DEVICE float over_factor(float scale, float factor) {
  return scale * float_of((254u << 23) - bits_of(factor));
}

}  // namespace gk
