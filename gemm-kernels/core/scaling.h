// The arithmetic of `quantize`, which gives the same bits on every back end.
#pragma once

#include <cstring>

#include "core/common.h"

namespace gk {

inline constexpr float kAmaxFloor = 1e-30f;

GK_HOST_DEVICE uint32_t bits_of(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

GK_HOST_DEVICE float float_of(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

// Magnitudes order as these integers do, with NaN above infinity, so a maximum keeps a NaN.
GK_HOST_DEVICE uint32_t magnitude_bits(float value) { return bits_of(value) & 0x7fffffffu; }

GK_HOST_DEVICE constexpr float largest_value(DType type) {
  return type == DType::e4m3 ? 448.0f : type == DType::i8 ? 127.0f : 57344.0f;
}

// A block that holds NaN or infinity gets such a scale, so that the fault stays visible.
GK_HOST_DEVICE float scale_for(uint32_t amax_bits, DType type, float amax_floor = kAmaxFloor,
                               bool power_of_two = false) {
  const float scale = float_of(larger(amax_bits, bits_of(amax_floor))) / largest_value(type);
  if (!power_of_two || amax_bits >= 0x7f800000u) return scale;
  return float_of((bits_of(scale) + 0x007fffffu) & 0x7f800000u);
}

GK_HOST_DEVICE float fixed_scale_for(uint32_t amax_bits, float scale) {
  return amax_bits < 0x7f800000u ? scale : float_of(0x7fc00000u);
}

// The power of two that brings a row's largest magnitude to 2^14 or just above, where fp16 has
// room to round it up. NaN and infinity stay as they are.
GK_HOST_DEVICE float fp16_scale_for(uint32_t amax_bits) {
  if (amax_bits >= 0x7f800000u) return 1.0f;
  return float_of((larger(amax_bits, bits_of(kAmaxFloor)) & 0x7f800000u) - (14u << 23));
}

// Between an expert's output and the weighted sum. A routing weight may bring back what overflows
// fp16.
constexpr DType expert_output_type(DType x) { return x == DType::f16 ? DType::f32 : x; }

}  // namespace gk
