// Turns two 4-bit codes into a pair of 16-bit floats, for the decoders of both families of kernels.
#pragma once

#include <type_traits>

#include "device/convert.cuh"

namespace gk::cuda {

// For the decoders that work on both halves of a word at once, so that pair j holds codes j and
// j + 4.
template <DType kType>
struct InPairs {
  using Pair = std::conditional_t<kType == DType::bf16, __nv_bfloat162, __half2>;

  GK_DEVICE static Pair pair_of(uint32_t bits) { return reinterpret_cast<const Pair&>(bits); }
  GK_DEVICE static uint32_t bits_of(Pair pair) { return reinterpret_cast<const uint32_t&>(pair); }

  GK_DEVICE static uint32_t scaled(Pair levels, uint32_t scales) {
    return bits_of(__hmul2_rn(levels, pair_of(scales)));
  }

  // Eight tokens' elements, paired as the codes are.
  GK_DEVICE static uint4 arrange(uint4 x) {
    return {__byte_perm(x.x, x.z, 0x5410), __byte_perm(x.x, x.z, 0x7632),
            __byte_perm(x.y, x.w, 0x5410), __byte_perm(x.y, x.w, 0x7632)};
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
    return of_two(codes >> j / 2 * 8 & 0x000f000f << nibble, nibble);
  }

  // Each half of `two` holds nothing but a code, from bit `nibble` on.
  GK_DEVICE static auto of_two(uint32_t two, int nibble = 0) {
    // One product makes both copies of a code, but in f16 they would meet and carry.
    return InPairs<kType>::pair_of(kType == DType::bf16
                                       ? two * ((1u << 12 | 1u << 6) >> nibble) & 0x81c081c0
                                       : (two << (12 - nibble) | two << (9 - nibble)) & 0x8e008e00);
  }
};

}  // namespace gk::cuda
