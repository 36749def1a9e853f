#pragma once

#include "fragments.h"

namespace gk::ptx {

inline uint32_t pack_16bit(DType type, float first, float second) {
  return emulator::bits_of_16(type, first) | emulator::bits_of_16(type, second) << 16;
}

inline uint32_t fp8_pair_to_f16(DType type, uint32_t four, int pair) {
  const auto value = [&](int i) { return emulator::value_of(type, four >> 8 * i & 255); };
  return pack_16bit(DType::f16, value(2 * pair), value(2 * pair + 1));
}

inline float larger_magnitude(float amax, float value) {
  return amax != amax || value != value ? NAN : fmaxf(amax, fabsf(value));
}

}  // namespace gk::ptx
