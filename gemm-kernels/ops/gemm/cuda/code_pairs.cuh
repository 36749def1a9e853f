// Turns two 4-bit codes into a pair of 16-bit floats, for the decoders of both families of kernels.
#pragma once

#include <type_traits>

#include "device/convert.cuh"
#include "ptx/order.cuh"

namespace gk::cuda {

// For the decoders that work on both halves of a word at once, so that pair j holds codes j and
// j + 4.
template <DType kType>
struct InPairs {
  using Pair = std::conditional_t<kType == DType::bf16, __nv_bfloat162, __half2>;

  GK_DEVICE static Pair pair_of(uint32_t bits) { return reinterpret_cast<const Pair&>(bits); }

  GK_DEVICE static uint32_t scaled(Pair levels, uint32_t scales) {
    const Pair values = __hmul2_rn(levels, pair_of(scales));
    return reinterpret_cast<const uint32_t&>(values);
  }

  // Eight tokens' elements, paired as the codes are.
  GK_DEVICE static uint4 arrange(uint4 x) {
    return {__byte_perm(x.x, x.z, 0x5410), __byte_perm(x.x, x.z, 0x7632),
            __byte_perm(x.y, x.w, 0x5410), __byte_perm(x.y, x.w, 0x7632)};
  }
};

// With its bits inverted and set into the mantissa of a negative power of two, an integer code
// reads as code - kOffset. Then kOffset - zero point is exact in bf16 too, for any zero point.
template <DType kType>
struct LoweredCodes {
  static constexpr uint32_t kPattern = kType == DType::bf16 ? 0xc30fc30f : 0xe40fe40f;
  static constexpr float kOffset = kType == DType::bf16 ? 143.0f : 1039.0f;

  uint32_t pattern;
  float offset;

  // Inverting its top bit makes int4 a uint4 whose zero point is 8.
  GK_DEVICE LoweredCodes(DType codes, int lane)
      : pattern(ptx::held(kPattern ^ (codes == DType::i4 ? 0x00080008 : 0), lane)),
        offset(ptx::held(0x1p23f + kOffset - (codes == DType::i4 ? 8 : 0))) {}

  // Codes j and j + 4.
  GK_DEVICE auto pair(uint32_t codes, int j) const {
    uint32_t bits;
    asm("lop3.b32 %0, %1, 0x000f000f, %2, 0x6a;" : "=r"(bits) : "r"(codes >> 4 * j), "r"(pattern));
    return InPairs<kType>::pair_of(bits);
  }

  // What makes a lowered code its level.
  GK_DEVICE float addend(uint32_t zero_point) const {
    return offset - __uint_as_float(zero_point | 0x4b000000);
  }
};

// With their bits where `kType` has its sign, and where its exponent meets its mantissa, e2m1 codes
// read as their levels over kDivisor.
template <DType kType>
struct TinyLevels {
  static constexpr float kDivisor = kType == DType::bf16 ? 0x1p126f : 0x1p14f;

  // Codes j and j + 4.
  GK_DEVICE static auto pair(uint32_t codes, int j) {
    const int nibble = j % 2 * 4;
    const uint32_t two = codes >> j / 2 * 8 & 0x000f000f << nibble;
    // One product makes both copies of a code, but in f16 they would meet and carry.
    return InPairs<kType>::pair_of(kType == DType::bf16
                                       ? two * ((1u << 12 | 1u << 6) >> nibble) & 0x81c081c0
                                       : (two << (12 - nibble) | two << (9 - nibble)) & 0x8e008e00);
  }
};

}  // namespace gk::cuda
