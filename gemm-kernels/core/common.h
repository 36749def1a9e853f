// Element types and arithmetic shared by host and device code.
#pragma once

#include <cstdint>

#include "core/types.h"

#ifdef __CUDACC__
#define GK_HOST_DEVICE __host__ __device__ __forceinline__
#define GK_DEVICE __device__ __forceinline__
#else
#define GK_HOST_DEVICE inline
#endif

namespace gk {

// One column of `kTypes`, folded into constants: kernels ask about types that they learn at run
// time, and neither a load nor a chain of branches would be cheap enough.
template <auto kField>
class TypeColumn {
  static constexpr int at(int code) { return code < kTypeCount ? kTypes[code].*kField : 0; }

  struct Extent {
    int first = kTypeCount, last = 0, count = 0;  // of the codes whose entry is not 0
    int digit_bits = 1;
  };

  static constexpr Extent extent() {
    Extent found;
    for (int code = 0; code < kTypeCount; ++code) {
      if (at(code) == 0) continue;
      if (found.count++ == 0) found.first = code;
      found.last = code;
      while (at(code) >> found.digit_bits) found.digit_bits *= 2;
    }
    return found;
  }

  static constexpr int kFirst = extent().first, kLast = extent().last, kCount = extent().count;
  static constexpr int kDigitBits = extent().digit_bits, kDigits = 64 / kDigitBits;

  static constexpr uint64_t digits_from(int first) {
    uint64_t word = 0;
    for (int i = 0; i < kDigits; ++i) word |= uint64_t(at(first + i)) << kDigitBits * i;
    return word;
  }

  // Each further word costs one selection.
  template <int kStart = 0>
  GK_HOST_DEVICE static constexpr uint64_t word_of(int code) {
    constexpr uint64_t kWord = digits_from(kStart);
    if constexpr (kStart + kDigits >= kTypeCount) {
      return kWord;
    } else {
      const uint64_t later = word_of<kStart + kDigits>(code);
      return code < kStart + kDigits ? kWord : later;
    }
  }

 public:
  GK_HOST_DEVICE static constexpr int of(DType type) {
    const int code = int(type);
    if constexpr (kDigitBits == 1 && kCount == kLast - kFirst + 1) {
      return code >= kFirst && (kLast == kTypeCount - 1 || code <= kLast);
    } else {
      const int place = kTypeCount <= kDigits ? code : code & (kDigits - 1);
      return word_of(code) >> kDigitBits * place & ((1 << kDigitBits) - 1);
    }
  }
};

// A packed type counts as its byte.
GK_HOST_DEVICE constexpr int size_of(DType type) { return TypeColumn<&TypeRow::bytes>::of(type); }
static_assert(size_of(DType::f32) == 4 && size_of(DType::i64) == 8 && size_of(DType::e2m1) == 1);

GK_HOST_DEVICE constexpr bool is_fp8(DType type) { return TypeColumn<&TypeRow::is_fp8>::of(type); }

// The operands of a product with whole-number sums.
GK_HOST_DEVICE constexpr bool is_integer(DType type) {
  return TypeColumn<&TypeRow::is_integer>::of(type);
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
