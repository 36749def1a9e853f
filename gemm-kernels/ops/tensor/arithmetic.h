// Steps on float, double and int64 that every back end shares. None is undefined for any input.
#pragma once

#include <cmath>
#include <limits>
#include <type_traits>

#include "core/activation.h"

// Lambdas that hold registers must be inlined, whatever their size.
#define GK_INLINE __attribute__((always_inline))

namespace gk::tensor {

template <class T>
inline constexpr bool kIsReal = std::is_floating_point_v<T>;

template <class T>
inline constexpr T kHighest =
    kIsReal<T> ? std::numeric_limits<T>::infinity() : std::numeric_limits<T>::max();
template <class T>
inline constexpr T kLowest = kIsReal<T> ? -kHighest<T> : std::numeric_limits<T>::min();

// Sums and products of these wrap around.
template <class T>
GK_HOST_DEVICE auto wrapping(T value) {
  return std::conditional_t<kIsReal<T>, T, uint64_t>(value);
}

// A NaN wins both.
template <class T>
GK_HOST_DEVICE T maximum_of(T a, T b) {
  return a > b || a != a ? a : b;
}
template <class T>
GK_HOST_DEVICE T minimum_of(T a, T b) {
  return a < b || a != a ? a : b;
}

template <class T>
GK_HOST_DEVICE T magnitude_of(T value) {
  if constexpr (kIsReal<T>) return std::fabs(value);
  return value < 0 ? T(-wrapping(value)) : value;
}

// For weights that are summed, where a subnormal result may become 0.
GK_HOST_DEVICE float quick_exp(float x) { return two_to_the(x * kLog2E); }
GK_HOST_DEVICE double quick_exp(double x) { return std::exp(x); }
GK_HOST_DEVICE float quick_reciprocal(float x) { return reciprocal(x); }
GK_HOST_DEVICE double quick_reciprocal(double x) { return 1 / x; }

// Towards zero, saturating. NaN becomes 0.
template <class T>
GK_HOST_DEVICE int64_t to_integer(T value) {
  if constexpr (kIsReal<T>) {
    if (!(std::fabs(value) < T(0x1p63))) return value > 0 ? INT64_MAX : value < 0 ? INT64_MIN : 0;
  }
  return int64_t(value);
}

// The library's rounding to FP8 saturates. torch's does for e4m3, but overflows for e5m2.
GK_HOST_DEVICE uint8_t with_e5m2_overflow(uint8_t saturated, float value) {
  return saturated + (std::fabs(value) >= 61440.0f);
}

}  // namespace gk::tensor
