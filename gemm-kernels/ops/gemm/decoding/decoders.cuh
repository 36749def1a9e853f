// Ways to decode pairs of weights, each to the bits that `dequantize` gives without a global scale,
// over `Params::shortfall`. `terms_of` makes what `decode` needs of two rows' scales and zero
// points.
#pragma once

#include "ops/gemm/decoding/levels.cuh"
#include "ops/gemm/decoding/terms.cuh"

namespace gk::decoding {

template <int kWords>
struct TermWords {
  uint32_t words[kWords];
};

template <class Levels>
GK_DEVICE uint32_t addends_of(const Levels& levels, RawTerms first, RawTerms second) {
  return cuda::pack_16bit(Levels::kType, levels.addend(first.zero_point),
                          levels.addend(second.zero_point));
}

// Integer codes with scales of the tokens' type.
template <DType kType, int kBits>
struct WholeDecoder {
  static constexpr int kScaleBytes = 2;
  static constexpr bool kHasZeroPoints = true;
  using Terms = TermWords<2>;

  const IntegerLevels<kType, kBits> levels;

  GK_DEVICE WholeDecoder(const Params& p, int lane) : levels(p, lane) {}

  GK_DEVICE Terms terms_of(RawTerms first, RawTerms second) const {
    return {first.scale + (second.scale << 16), addends_of(levels, first, second)};
  }

  GK_DEVICE uint32_t decode(uint4 codes, int which, int row, const Terms& terms) const {
    const auto two = levels.pair(codes, which, twice<kType>(terms.words[1], row));
    return cuda::InPairs<kType>::bits_of(__hmul2_rn(two, twice<kType>(terms.words[0], row)));
  }
};

// e2m1 codes beside bf16. An e4m3 scale takes what the shortfall leaves of the tiny levels'
// divisor, but an e8m0 one has no room for that.
template <DType kScaleType>
struct E2m1Decoder {
  static constexpr DType kType = DType::bf16;
  static constexpr int kScaleBytes = 1;
  static constexpr bool kHasZeroPoints = false;
  static constexpr uint32_t kDivisors = 0x7e807e80;
  using Terms = TermWords<1>;
  using Pairs = cuda::InPairs<kType>;

  const FourCodes four;

  GK_DEVICE E2m1Decoder(const Params&, int lane) : four(lane) {}

  GK_DEVICE Terms terms_of(RawTerms first, RawTerms second) const {
    if constexpr (kScaleType == DType::e8m0) {
      // Exponent 0 is subnormal. Infinity, from 255, times zero makes that scale NaN.
      const uint32_t both = __vmaxu2((first.scale << 7) + (second.scale << 23), 0x00400040);
      const auto pair = Pairs::pair_of(both);
      return {Pairs::bits_of(__hfma2(pair, Pairs::pair_of(0), pair))};
    } else {
      constexpr float kLift = cuda::TinyLevels<kType>::kDivisor / kNvfp4Shortfall;
      const auto two = cuda::InPairs<DType::f16>::pair_of(
          cuda::fp8_pair_to_f16(DType::e4m3, first.scale + (second.scale << 8), 0));
      return {cuda::pack_16bit(kType, kLift * __low2float(two), kLift * __high2float(two))};
    }
  }

  GK_DEVICE uint32_t decode(uint4 codes, int which, int row, const Terms& terms) const {
    auto two = cuda::TinyLevels<kType>::of_two(four.dot(codes, which, 0x10000001));
    if (kScaleType == DType::e8m0) two = __hmul2_rn(two, Pairs::pair_of(kDivisors));
    return Pairs::bits_of(__hmul2_rn(two, twice<kType>(terms.words[0], row)));
  }
};

// 4-bit integers with f16 scales, one at a time in fp32. A finite scale times a zero point is exact
// there, so one instruction can shift and scale.
template <DType kType>
struct FusedDecoder {
  static constexpr int kScaleBytes = 2;
  static constexpr bool kHasZeroPoints = true;
  // A code in the third byte of these bits adds itself to their value.
  static constexpr uint32_t kBaseBits = 0x43000000;
  static constexpr float kBase = 128.0f;
  using Terms = TermWords<4>;

  const FourCodes four;
  const uint32_t top_bits;  // inverted, they make int4 a uint4 whose zero point is 8

  GK_DEVICE FusedDecoder(const Params& p, int lane)
      : four(lane), top_bits(ptx::held(p.codes == DType::i4 ? 0x80088008 : 0, lane)) {}

  GK_DEVICE Terms terms_of(RawTerms first, RawTerms second) const {
    const auto scale = [](RawTerms raw) { return cuda::factor_of(DType::f16, raw.scale); };
    const auto addend = [&](RawTerms raw) {
      return (0x1p23f - kBase - __uint_as_float(raw.zero_point + (top_bits & 8) + 0x4b000000)) *
             scale(raw);
    };
    return {bits_of(scale(first)), bits_of(scale(second)), bits_of(addend(first)),
            bits_of(addend(second))};
  }

  GK_DEVICE uint32_t decode(uint4 codes, int which, int row, const Terms& terms) const {
    const auto value = [&](uint32_t bits) {
      return __fmaf_rn(float_of(bits), float_of(terms.words[row]), float_of(terms.words[2 + row]));
    };
    // Permutations and dot products run side by side.
    return cuda::pack_16bit(
        kType, value(ptx::permute(four.of(codes, top_bits), kBaseBits, 0x7044 | which << 9)),
        value(four.dot(codes, which, 0x10000000, kBaseBits, top_bits)));
  }
};

// Any scales, one weight at a time in fp32, from levels in f16.
template <class Levels, DType kType>
struct InFloatDecoder {
  static constexpr int kScaleBytes = kAnySize;
  static constexpr bool kHasZeroPoints = Levels::kHasZeroPoints;
  using Terms = TermWords<2 + kHasZeroPoints>;

  const Params& p;
  const Levels levels;

  GK_DEVICE InFloatDecoder(const Params& params, int lane) : p(params), levels(params, lane) {}

  GK_DEVICE Terms terms_of(RawTerms first, RawTerms second) const {
    Terms terms = {bits_of(scale_of(p, first.scale)), bits_of(scale_of(p, second.scale))};
    if constexpr (kHasZeroPoints) terms.words[2] = addends_of(levels, first, second);
    return terms;
  }

  GK_DEVICE uint32_t decode(uint4 codes, int which, int row, const Terms& terms) const {
    const __half2 two =
        levels.pair(codes, which, twice<DType::f16>(terms.words[2 * kHasZeroPoints], row));
    const float scale = float_of(terms.words[row]);
    return cuda::pack_16bit(kType, __fmul_rn(__low2float(two), scale),
                            __fmul_rn(__high2float(two), scale));
  }
};

// Any 16 levels and any scales. Each lane holds a level, and a shuffle looks it up.
template <DType kType>
struct LookupDecoder {
  static constexpr int kScaleBytes = kAnySize;
  static constexpr bool kHasZeroPoints = false;
  using Terms = TermWords<2>;

  const Params& p;
  const uint32_t selector;
  const float level;

  GK_DEVICE LookupDecoder(const Params& params, int lane)
      : p(params), selector(ptx::held(0x40 + lane % 4 * 0x11, lane)), level(p.levels[lane % 16]) {}

  GK_DEVICE Terms terms_of(RawTerms first, RawTerms second) const {
    return {bits_of(scale_of(p, first.scale)), bits_of(scale_of(p, second.scale))};
  }

  GK_DEVICE uint32_t decode(uint4 codes, int which, int row, const Terms& terms) const {
    const uint32_t four = ptx::permute(codes.x, codes.y, selector);
    const auto value = [&](int nibble) {
      return __fmul_rn(__shfl_sync(~0u, level, four >> (8 * which + 4 * nibble)),
                       float_of(terms.words[row]));
    };
    return cuda::pack_16bit(kType, value(0), value(1));
  }
};

}  // namespace gk::decoding
