// How wgmma is told where an operand lies in shared memory.
#pragma once

#include "core/common.h"

namespace gk::ptx {

// A shared-memory address as descriptors count it, in units of 16 bytes.
GK_DEVICE uint32_t location_of(uint32_t address) { return (address & 0x3ffff) >> 4; }

// Describes rows of 128 bytes with the 128-byte swizzle, as `cuda::operand_map` loads them.
GK_DEVICE uint64_t describe_operand(uint32_t location) {
  constexpr uint64_t kSwizzle = uint64_t{1} << 62, kEightRows = uint64_t{1024 / 16} << 32;
  return kSwizzle | kEightRows | location;
}

// Describes up to eight rows without a swizzle: their first 16 bytes one after the other, and then
// the next 16 of each. The other rows of the eight are whatever follows.
GK_DEVICE uint64_t describe_interleaved(uint32_t location, int rows) {
  return location | rows << 16;
}

// Describes 16-bit values whose K is the slow axis, with the same swizzle: 64 values of each of
// `rows` rows, and then the next 64.
inline constexpr int kSquareBytes = 64 * 128;
GK_DEVICE uint64_t describe_transposed(uint32_t location, int rows = 64) {
  return describe_operand(location | rows * 128 / 16 << 16);
}

}  // namespace gk::ptx
