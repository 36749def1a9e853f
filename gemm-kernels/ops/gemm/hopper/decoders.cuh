// Ways to decode 4-bit weights into wgmma's register operand, each to the very bits that
// `dequantize` gives without a global scale.
//
// Weights stay as `Packed` holds them, so the lane q of each four needs byte q of every word.
// `decode` gets two such bytes, as the low half of a word, and gives a pair of values for each.
// `terms_of` makes what it needs of a scale and a zero point.
#pragma once

#include "ops/gemm/cuda/code_pairs.cuh"
#include "ops/gemm/hopper/params.h"

namespace gk::hopper {

template <int kWords>
struct GroupTerms {
  uint32_t words[kWords];
};

// The two codes of one of those bytes, at the low end of each half. Other bits are not zero.
GK_DEVICE uint32_t spread_codes(uint32_t bytes, int which) {
  return __dp2a_lo(0x1001u << 16 * which, bytes, 0u);
}

// Integer codes with scales of the tokens' type, two at a time in that type's own arithmetic.
template <DType kType>
struct WholeDecoder {
  using Terms = GroupTerms<1>;
  static constexpr int kScaleSizes = 2;  // a bit for each size in bytes that scales may have
  static constexpr bool kHasZeroPoints = true;

  const cuda::LoweredCodes<kType> lowered;

  GK_DEVICE WholeDecoder(const DecodingParams& params, int lane) : lowered(params.codes, lane) {}

  GK_DEVICE Terms terms_of(uint32_t scale, uint32_t zero_point) const {
    return {cuda::pack_16bit(kType, 0.0f, lowered.addend(zero_point)) | scale};
  }

  GK_DEVICE uint32_t decode(uint32_t bytes, int which, Terms terms) const {
    using Pairs = cuda::InPairs<kType>;
    const auto addends = Pairs::pair_of(__byte_perm(terms.words[0], 0, 0x3232));
    return Pairs::scaled(__hadd2_rn(lowered.pair(spread_codes(bytes, which), 0), addends),
                         __byte_perm(terms.words[0], 0, 0x1010));
  }
};

// Integer codes with f16 scales, one at a time in fp32. A finite scale times a zero point is exact
// there, so one instruction can shift and scale.
template <DType kType>
struct FusedDecoder {
  using Terms = GroupTerms<2>;
  static constexpr int kScaleSizes = 2;
  static constexpr bool kHasZeroPoints = true;
  // A code at bit 15 of these bits adds itself to their value.
  static constexpr uint32_t kBaseBits = 0x43800000;
  static constexpr float kBase = 256.0f;

  const uint32_t top_bits;  // inverted, they make int4 a uint4 whose zero point is 8

  GK_DEVICE FusedDecoder(const DecodingParams& params, int lane)
      : top_bits(ptx::held(params.codes == DType::i4 ? 0x8888 : 0, lane)) {}

  GK_DEVICE Terms terms_of(uint32_t scale_bits, uint32_t zero_point) const {
    const float scale = cuda::factor_of(DType::f16, scale_bits);
    const float addend = (-kBase - float(zero_point + (top_bits & 8))) * scale;
    return {__float_as_uint(scale), __float_as_uint(addend)};
  }

  GK_DEVICE uint32_t decode(uint32_t bytes, int which, Terms terms) const {
    const auto value = [&](int nibble) {
      const uint32_t codes = (bytes ^ top_bits) & 0x0f0fu << 4 * nibble;
      const uint32_t bits = __dp2a_lo(0x8000u >> 4 * nibble << 16 * which, codes, kBaseBits);
      return __fmaf_rn(__uint_as_float(bits), __uint_as_float(terms.words[0]),
                       __uint_as_float(terms.words[1]));
    };
    return cuda::pack_16bit(kType, value(0), value(1));
  }
};

// e2m1 codes with e8m0 or e4m3 scales, in bf16, which holds every such scale.
struct E2m1Decoder {
  using Terms = GroupTerms<1>;
  static constexpr int kScaleSizes = 1;
  static constexpr bool kHasZeroPoints = false;
  static constexpr uint32_t kRebias = 0x7e807e80;  // the tiny levels' divisor, twice

  const DecodingParams& params;

  GK_DEVICE E2m1Decoder(const DecodingParams& given, int) : params(given) {}

  GK_DEVICE Terms terms_of(uint32_t scale, uint32_t) const {
    const float value = params.scales.type == DType::e8m0 ? cuda::factor_of(DType::e8m0, scale)
                                                          : cuda::value_of_e4m3(scale);
    return {__byte_perm(__float_as_uint(value), 0, 0x3232)};
  }

  GK_DEVICE uint32_t decode(uint32_t bytes, int which, Terms terms) const {
    using Pairs = cuda::InPairs<DType::bf16>;
    const auto tiny = cuda::TinyLevels<DType::bf16>::pair(spread_codes(bytes, which), 0);
    return Pairs::scaled(__hmul2_rn(tiny, Pairs::pair_of(kRebias)), terms.words[0]);
  }
};

// Any codes and scales. Each lane holds a level, and a shuffle looks it up.
template <DType kType>
struct LookupDecoder {
  using Terms = GroupTerms<2>;
  static constexpr int kScaleSizes = 1 | 2 | 4;
  static constexpr bool kHasZeroPoints = true;

  const DecodingParams& params;
  const float level;

  GK_DEVICE LookupDecoder(const DecodingParams& given, int lane)
      : params(given), level(given.levels[lane % 16]) {}

  GK_DEVICE Terms terms_of(uint32_t scale, uint32_t zero_point) const {
    const DType type = params.scales.type;
    const float value = type == DType::none   ? 1.0f
                        : type == DType::e4m3 ? cuda::value_of_e4m3(scale)
                                              : cuda::factor_of(type, scale);
    return {__float_as_uint(value), __float_as_uint(float(zero_point))};
  }

  GK_DEVICE uint32_t decode(uint32_t bytes, int which, Terms terms) const {
    const auto value = [&](int nibble) {
      const float found = __shfl_sync(~0u, level, bytes >> (8 * which + 4 * nibble));
      return __fmul_rn(found - __uint_as_float(terms.words[1]), __uint_as_float(terms.words[0]));
    };
    return cuda::pack_16bit(kType, value(0), value(1));
  }
};

}  // namespace gk::hopper
