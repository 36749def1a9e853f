// Loads, stores and roundings for an element type that is known only at run time.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "core/scaling.h"
#include "ptx/convert.cuh"

namespace gk::cuda {

using ptx::fp8_pair_to_f16, ptx::larger_magnitude, ptx::pack_16bit;

GK_DEVICE float fp8_to_float(DType type, uint8_t bits) {
  return __half2float(__ushort_as_half(fp8_pair_to_f16(type, bits, 0)));
}

// For the types that a scale or a bias may have: f32, f16, bf16 and e8m0.
GK_DEVICE float factor_of(DType type, uint32_t bits) {
  if (type == DType::f32) return __uint_as_float(bits);
  // The top mantissa bit turns exponent 0 into 2^-127, and 255 into NaN.
  if (type == DType::e8m0)
    return __uint_as_float(bits << 23 | (bits == 0 || bits == 255 ? 1u << 22 : 0u));
  return type == DType::bf16 ? __uint_as_float(bits << 16) : __half2float(__ushort_as_half(bits));
}

GK_DEVICE float value_of_e4m3(uint32_t bits) {
  return __half2float(__nv_cvt_fp8_to_halfraw(bits, __NV_E4M3));
}

GK_DEVICE float load_factor(const void* data, DType type, int64_t index) {
  if (type == DType::f32) return static_cast<const float*>(data)[index];
  if (type == DType::e8m0) return factor_of(DType::e8m0, static_cast<const uint8_t*>(data)[index]);
  return factor_of(type == DType::bf16 ? DType::bf16 : DType::f16,
                   static_cast<const uint16_t*>(data)[index]);
}

// Here and below, `kIntegers` adds int8, uint8 and int32 to the types, at the cost of a branch.
template <bool kIntegers = false>
GK_DEVICE float load_float(const void* data, DType type, int64_t index) {
  if constexpr (kIntegers) {
    if (type == DType::i8) return static_cast<const int8_t*>(data)[index];
    if (type == DType::u8) return static_cast<const uint8_t*>(data)[index];
    if (type == DType::i32) return static_cast<const int32_t*>(data)[index];
  }
  return is_fp8(type) ? fp8_to_float(type, static_cast<const uint8_t*>(data)[index])
                      : load_factor(data, type, index);
}

// As `pack_fp8` rounds, for GPUs before 8.9. The toolkit's own stand-in works in fp64.
GK_DEVICE uint32_t round_to_fp8(DType type, float value) {
  const int dropped = type == DType::e4m3 ? 20 : 21, bias = type == DType::e4m3 ? 7 : 15;
  const float size = fminf(fabsf(value), largest_value(type));
  // Adding a number whose last bit is worth one step of FP8 rounds to that step.
  const uint32_t exponent = larger<uint32_t>(bits_of(size) & 0x7f800000, (128 - bias) << 23);
  const float shifter = float_of(exponent + (dropped << 23));
  const float rounded = __fsub_rn(__fadd_rn(size, shifter), shifter);
  const uint32_t code = bits_of(__fmul_rn(rounded, float_of(bias << 23))) >> dropped;
  return value == value ? code | (bits_of(value) >> 24 & 0x80) : 0x7f;
}

// Two FP8 values, rounded to nearest even and saturated; NaN stays NaN.
GK_DEVICE uint32_t pack_fp8(DType type, float first, float second) {
#if __CUDA_ARCH__ >= 890
  const float2 pair{first, second};
  return type == DType::e4m3 ? __nv_cvt_float2_to_fp8x2(pair, __NV_SATFINITE, __NV_E4M3)
                             : __nv_cvt_float2_to_fp8x2(pair, __NV_SATFINITE, __NV_E5M2);
#else
  return round_to_fp8(type, first) | round_to_fp8(type, second) << 8;
#endif
}

// Four int8 or uint8 values, rounded to nearest even and saturated; NaN becomes 0.
GK_DEVICE uint32_t pack_integers(DType type, const float* values) {
  const int least = type == DType::i8 ? -128 : 0;
  uint32_t bits = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    bits |= uint32_t(min(max(__float2int_rn(values[i]), least), least + 255) & 255) << 8 * i;
  }
  return bits;
}

template <bool kIntegers = false>
GK_DEVICE void store_float(void* data, DType type, int64_t index, float value) {
  if (type == DType::f32) {
    static_cast<float*>(data)[index] = value;
  } else if (kIntegers && type == DType::i32) {
    static_cast<int32_t*>(data)[index] = __float2int_rn(value);
  } else if (kIntegers && is_integer(type)) {
    const float four[4] = {value};
    static_cast<uint8_t*>(data)[index] = pack_integers(type, four);
  } else if (is_fp8(type)) {
    static_cast<uint8_t*>(data)[index] = pack_fp8(type, value, 0.0f);
  } else {
    static_cast<uint16_t*>(data)[index] = pack_16bit(type, value, 0.0f);
  }
}

// `address` is aligned to the four elements' size, and their type is not int32.
template <bool kIntegers = false>
GK_DEVICE void store_four(void* address, DType type, const float (&values)[4]) {
  if (type == DType::f32) {
    *static_cast<float4*>(address) = {values[0], values[1], values[2], values[3]};
  } else if (kIntegers && is_integer(type)) {
    *static_cast<uint32_t*>(address) = pack_integers(type, values);
  } else if (is_fp8(type)) {
    *static_cast<uint32_t*>(address) =
        pack_fp8(type, values[0], values[1]) | pack_fp8(type, values[2], values[3]) << 16;
  } else {
    *static_cast<uint2*>(address) = {pack_16bit(type, values[0], values[1]),
                                     pack_16bit(type, values[2], values[3])};
  }
}

}  // namespace gk::cuda
