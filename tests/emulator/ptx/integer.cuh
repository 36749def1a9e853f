#pragma once

#include "core/common.h"

namespace gk::ptx {

// The top bit of a selector spreads its byte's sign.
inline uint32_t permute(uint32_t first, uint32_t second, uint32_t selectors) {
  uint32_t bytes = __byte_perm(first, second, selectors);
  for (int i = 0; i < 4; ++i) {
    const uint32_t own = 255u << 8 * i;
    if (selectors >> 4 * i & 8) bytes = bytes >> 8 * i & 128 ? bytes | own : bytes & ~own;
  }
  return bytes;
}

inline uint32_t masked_xor(uint32_t bits, uint32_t mask, uint32_t pattern) {
  return (bits & mask) ^ pattern;
}

inline const char* step_from(const char* first, uint32_t index, uint32_t stride) {
  return first + uint64_t{index} * stride;
}

}  // namespace gk::ptx
