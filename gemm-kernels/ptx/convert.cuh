// Conversions between floating-point types.
#pragma once

#include "core/common.h"

namespace gk::ptx {

// Two of a word's four FP8 values as f16, which holds each exactly.
GK_DEVICE uint32_t fp8_pair_to_f16(DType type, uint32_t four, int pair) {
  if (type == DType::e5m2) return __byte_perm(four, 0, pair ? 0x3424 : 0x1404);
  uint32_t halves;
#if __CUDA_ARCH__ >= 890
  uint16_t pairs[2];  // taken apart like this, the upper one costs no shift
  asm("mov.b32 {%0, %1}, %2;" : "=h"(pairs[0]), "=h"(pairs[1]) : "r"(four));
  asm volatile("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pairs[pair]));
#else
  // Moved into f16's fields, a value is 2^8 too small. Only NaN carries into the top exponent bit.
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(halves) : "r"(four), "r"(pair ? 0xb3a2 : 0x9180));
  halves = halves << 7 & 0xbf80bf80;
  halves |= (halves + 0x00800080) & 0x40004000;
  asm("mul.f16x2 %0, %0, %1;" : "+r"(halves) : "r"(0x5c005c00));
#endif
  return halves;
}

// Two f16 or bf16 values, the first in the low half.
GK_DEVICE uint32_t pack_16bit(DType type, float first, float second) {
  uint32_t bits;
  if (type == DType::bf16) {
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(first), "f"(second));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(first), "f"(second));
  }
  return bits;
}

// As `magnitude_bits` orders them: a NaN wins.
GK_DEVICE float larger_magnitude(float amax, float value) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(amax) : "f"(fabsf(value)));
  return amax;
}

}  // namespace gk::ptx
