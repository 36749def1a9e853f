// Integer instructions that the compiler would not choose by itself.
#pragma once

#include "core/common.h"

namespace gk::ptx {

// Unlike `__byte_perm`, it spends no instruction on clearing the top bit of each selector.
GK_DEVICE uint32_t permute(uint32_t first, uint32_t second, uint32_t selectors) {
  uint32_t bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(first), "r"(second), "r"(selectors));
  return bytes;
}

// `(bits & mask) ^ pattern`, in one instruction even where both are constants.
GK_DEVICE uint32_t masked_xor(uint32_t bits, uint32_t mask, uint32_t pattern) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(bits) : "r"(mask), "r"(pattern));
  return bits;
}

// `first + index * stride`, in the form that ptxas turns into one instruction. Of `mad.wide` it
// makes three.
GK_DEVICE const char* step_from(const char* first, uint32_t index, uint32_t stride) {
  asm("{ .reg .b32 low, high; mov.b64 {low, high}, %0; mad.lo.cc.u32 low, %1, %2, low;"
      "madc.hi.u32 high, %1, %2, high; mov.b64 %0, {low, high}; }"
      : "+l"(first)
      : "r"(index), "r"(stride));
  return first;
}

}  // namespace gk::ptx
