// Element types and arithmetic shared by host and device code.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define GK_HOST_DEVICE __host__ __device__ __forceinline__
#define GK_DEVICE __device__ __forceinline__
#else
#define GK_HOST_DEVICE inline
#endif

namespace gk {

// clang-format off
enum class DType : int32_t {
  none, f32, f16, bf16, e4m3, e5m2, e8m0, i32, i64, i8, u8,
  i4, u4, b1, nf4, e2m1  // packed, several to a byte: see formats.h
};
// clang-format on

// A digit for each type, the last type first: in device code a table beats a chain of branches.
// A packed type counts as its byte.
GK_HOST_DEVICE constexpr int size_of(DType type) {
  return 0x1111111841112241 >> 4 * int(type) & 15;
}
static_assert(size_of(DType::f32) == 4 && size_of(DType::bf16) == 2 && size_of(DType::i64) == 8);

GK_HOST_DEVICE constexpr bool is_fp8(DType type) {
  return type == DType::e4m3 || type == DType::e5m2;
}

// The operands of a product with whole-number sums.
GK_HOST_DEVICE constexpr bool is_integer(DType type) {
  return type >= DType::i8 && type <= DType::b1;
}

// The types that `quantize` makes. Weights of these meet inputs that are quantised alike.
GK_HOST_DEVICE constexpr bool is_quantized(DType type) { return is_fp8(type) || type == DType::i8; }

template <class T>
GK_HOST_DEVICE constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
GK_HOST_DEVICE constexpr T round_up(T value, T multiple) {
  return ceil_div(value, multiple) * multiple;
}

template <class T>
GK_HOST_DEVICE constexpr T smaller(T a, T b) {
  return b < a ? b : a;
}

template <class T>
GK_HOST_DEVICE constexpr T larger(T a, T b) {
  return a < b ? b : a;
}

}  // namespace gk
