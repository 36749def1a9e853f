// Ways to decode eight packed weights, each to the very bits that `dequantize` gives without a
// global scale. A decoder is made for each group, from a lane's scales and zero points. Its
// `Constants` outlast it.
#pragma once

#include <tuple>

#include "ops/gemm/cuda/code_pairs.cuh"
#include "ops/gemm/decoding/levels.cuh"
#include "ops/gemm/portable/lookup.cuh"
#include "ops/gemm/portable/parts.cuh"

namespace gk::portable {

using cuda::InPairs, cuda::TinyLevels;

// With its bits inverted and set into the mantissa of a negative power of two, an integer code
// reads as code - kOffset. Then kOffset - zero point is exact in bf16 too, for any zero point.
struct LoweredCodes {
  static constexpr DType kType = DType::bf16;
  static constexpr uint32_t kPattern = 0xc30fc30f;
  static constexpr float kOffset = 143.0f;

  uint32_t pattern;
  float offset;

  // Inverting its top bit makes int4 a uint4 whose zero point is 8.
  GK_DEVICE LoweredCodes(const Params& p, Seat seat)
      : pattern(ptx::held(kPattern ^ (p.weights.type == DType::i4 ? 0x00080008 : 0), seat.lane)),
        offset(ptx::held(0x1p23f + kOffset - (p.weights.type == DType::i4 ? 8 : 0))) {}

  // Codes j and j + 4.
  GK_DEVICE auto pair(uint32_t codes, int j) const {
    return InPairs<kType>::pair_of(ptx::masked_xor(codes >> 4 * j, 0x000f000f, pattern));
  }

  // What makes a lowered code its level.
  GK_DEVICE float addend(uint32_t zero_point) const {
    return offset - __uint_as_float(zero_point | 0x4b000000);
  }
};

// Integer codes with scales of the tokens' type, two at a time in that type's own arithmetic. As in
// `decoding::IntegerLevels`, a byte's upper code needs no shift.
template <class T>
struct WholeDecoder : InPairs<T::kTokenType> {
  static constexpr DType kType = T::kTokenType;
  static constexpr int kLaneWeights = T::kLaneWeights;
  using InPairs<kType>::scaled;
  using LaneBits = RawScales<kLaneWeights>;
  using Levels = decoding::IntegerLevels<kType, 4>;
  static constexpr bool kHasZeroPoints = true;

  struct Constants : Levels {
    uint32_t patterns[2];

    GK_DEVICE Constants(const Params& p, Seat seat)
        : Levels(p.decoding, seat.lane),
          patterns{ptx::held(__byte_perm(this->pattern, 0, 0x1010), seat.lane),
                   ptx::held(__byte_perm(this->pattern, 0, 0x3232), seat.lane)} {}
  };

  const Constants levels;
  uint32_t addends[kLaneWeights], scales[kLaneWeights];

  GK_DEVICE WholeDecoder(const Params&, Constants constants, const LaneBits& raw,
                         const LaneBits& zero_points)
      : levels(constants) {
#pragma unroll
    for (int i = 0; i < kLaneWeights; ++i) {
      const float addend = levels.addend(zero_points.bits[i]);
      addends[i] = cuda::pack_16bit(kType, addend, addend + Levels::kUpperOffset);
      scales[i] = __byte_perm(raw.bits[i], 0, 0x1010);
    }
  }

  GK_DEVICE void decode(uint32_t codes, int row, uint32_t (&pairs)[4]) const {
    using decoding::twice;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const uint32_t bits =
          ptx::masked_xor(codes >> j / 2 * 8, 0x000f000f << j % 2 * 4, levels.patterns[j % 2]);
      pairs[j] = scaled(__hfma2(this->pair_of(bits), twice<kType>(Levels::kFactors, j % 2),
                                twice<kType>(addends[row], j % 2)),
                        scales[row]);
    }
  }
};

struct NoConstants {
  GK_DEVICE NoConstants(const Params&, Seat) {}
};

// e2m1 codes with e8m0 scales, in bf16, which holds every such scale.
template <class T>
struct Mxfp4Decoder : InPairs<DType::bf16> {
  static constexpr int kLaneWeights = T::kLaneWeights;
  using LaneBits = RawScales<kLaneWeights>;
  using Constants = NoConstants;
  static constexpr bool kHasZeroPoints = false;
  static constexpr uint32_t kRebias = 0x7e807e80;  // the tiny levels' divisor, twice

  uint32_t scales[kLaneWeights];

  GK_DEVICE Mxfp4Decoder(const Params&, Constants, const LaneBits& raw, const LaneBits&) {
#pragma unroll
    for (int i = 0; i < kLaneWeights; ++i)
      scales[i] =
          __byte_perm(__float_as_uint(cuda::factor_of(DType::e8m0, raw.bits[i])), 0, 0x3232);
  }

  GK_DEVICE void decode(uint32_t codes, int row, uint32_t (&pairs)[4]) const {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const auto tiny = TinyLevels<DType::bf16>::pair(codes, j);
      pairs[j] = scaled(__hmul2_rn(tiny, pair_of(kRebias)), scales[row]);
    }
  }
};

// e2m1 codes with e4m3 scales, whose products are exact in both types. A scale takes as much of the
// tiny levels' divisor as it can hold, and the epilogue the rest, which saves a multiplication.
template <class T>
struct Nvfp4Decoder : InPairs<T::kTokenType> {
  static constexpr DType kType = T::kTokenType;
  static constexpr int kLaneWeights = T::kLaneWeights;
  using LaneBits = RawScales<kLaneWeights>;
  using Constants = NoConstants;
  static constexpr bool kHasZeroPoints = false;
  static constexpr float kLift = TinyLevels<kType>::kDivisor / T::kShortfall;

  uint32_t scales[kLaneWeights];

  GK_DEVICE Nvfp4Decoder(const Params&, Constants, const LaneBits& raw, const LaneBits&) {
#pragma unroll
    for (int i = 0; i < kLaneWeights; ++i) {
      const uint32_t halves = cuda::fp8_pair_to_f16(DType::e4m3, raw.bits[i], 0);
      const float lifted = kLift * __low2float(InPairs<DType::f16>::pair_of(halves));
      scales[i] = cuda::pack_16bit(kType, lifted, lifted);
    }
  }

  GK_DEVICE void decode(uint32_t codes, int row, uint32_t (&pairs)[4]) const {
#pragma unroll
    for (int j = 0; j < 4; ++j)
      pairs[j] = InPairs<kType>::scaled(TinyLevels<kType>::pair(codes, j), scales[row]);
  }
};

// Integer codes with any scales, one at a time in fp32.
template <class T>
struct FloatDecoder {
  static constexpr int kLaneWeights = T::kLaneWeights;
  using LaneBits = RawScales<kLaneWeights>;
  using Constants = LoweredCodes;
  static constexpr bool kHasZeroPoints = true;

  const Constants lowered;
  float addends[kLaneWeights], scales[kLaneWeights];

  GK_DEVICE FloatDecoder(const Params& p, Constants constants, const LaneBits& raw,
                         const LaneBits& zero_points)
      : lowered(constants) {
    raw.convert(weight_scale_type<T>(p), scales);
#pragma unroll
    for (int i = 0; i < kLaneWeights; ++i) addends[i] = lowered.addend(zero_points.bits[i]);
  }

  // Of the pair's second code. The bf16 pair (0, x) has the bits of x in fp32, so one instruction
  // picks a code, shifts it by the zero point and widens it.
  GK_DEVICE float value(__nv_bfloat162 pair, int row) const {
    const auto second = [](float x) { return InPairs<DType::bf16>::pair_of(__float_as_uint(x)); };
    const __nv_bfloat162 level = __hfma2(pair, second(1.0f), second(addends[row]));
    return __fmul_rn(reinterpret_cast<const float&>(level), scales[row]);
  }

  GK_DEVICE void decode(uint32_t codes, int row, uint32_t (&pairs)[4]) const {
    float values[8];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const __nv_bfloat162 pair = lowered.pair(codes, j);
      values[j] = value(__low2bfloat162(pair), row), values[j + 4] = value(pair, row);
    }
#pragma unroll
    for (int j = 0; j < 4; ++j)
      pairs[j] = cuda::pack_16bit(T::kTokenType, values[2 * j], values[2 * j + 1]);
  }

  GK_DEVICE static uint4 arrange(uint4 x) { return x; }
};

// The same for f16 scales. A finite one times a zero point is exact in fp32, so that one
// instruction can shift and scale.
template <class T>
struct FusedDecoder {
  static constexpr DType kType = T::kTokenType;
  static constexpr int kLaneWeights = T::kLaneWeights;
  using LaneBits = RawScales<kLaneWeights>;
  static constexpr bool kHasZeroPoints = true;
  // A code in the third byte of these bits adds itself to their value.
  static constexpr uint32_t kBaseBits = 0x43000000;
  static constexpr float kBase = 128.0f;

  struct Constants {
    uint32_t top_bits;
    float offset;

    GK_DEVICE Constants(const Params& p, Seat seat)
        : top_bits(ptx::held(p.weights.type == DType::i4 ? 0x88888888 : 0, seat.lane)),
          offset(ptx::held(0x1p23f - kBase - (p.weights.type == DType::i4 ? 8 : 0))) {}
  };

  uint32_t top_bits;
  float addends[kLaneWeights], scales[kLaneWeights];

  GK_DEVICE FusedDecoder(const Params&, Constants constants, const LaneBits& raw,
                         const LaneBits& zero_points)
      : top_bits(constants.top_bits) {
    raw.convert(DType::f16, scales);
#pragma unroll
    for (int i = 0; i < kLaneWeights; ++i) {
      addends[i] = constants.offset - __uint_as_float(zero_points.bits[i] | 0x4b000000);
      addends[i] *= scales[i];
    }
  }

  GK_DEVICE void decode(uint32_t codes, int row, uint32_t (&pairs)[4]) const {
    const auto value = [&](uint32_t bits) {
      return __fmaf_rn(__uint_as_float(bits), scales[row], addends[row]);
    };
    const uint32_t low = (codes ^ top_bits) & 0x0f0f0f0f, high = (codes ^ top_bits) & 0xf0f0f0f0;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      // Permutations and dot products run side by side.
      const uint32_t shift = 0x1000u << j % 2 * 16;
      pairs[j] = cuda::pack_16bit(
          kType, value(__byte_perm(low, kBaseBits, 0x7044 | j << 8)),
          value(j < 2 ? __dp2a_lo(shift, high, kBaseBits) : __dp2a_hi(shift, high, kBaseBits)));
    }
  }

  GK_DEVICE static uint4 arrange(uint4 x) { return x; }
};

// 8-bit weights with any scales, one at a time in fp32. Memory bounds them even so.
template <class T>
struct ByteDecoder {
  static constexpr int kLaneWeights = T::kLaneWeights;
  using LaneBits = RawScales<kLaneWeights>;
  static constexpr bool kAreIntegers = T::kOperands == Operands::int8_weights;
  static constexpr bool kHasZeroPoints = kAreIntegers;
  // A code in the first byte of these bits adds itself to their value.
  static constexpr uint32_t kBaseBits = 0x4b000000;

  // Inverting its top bit makes int8 a uint8 whose zero point is 128.
  struct Constants {
    uint32_t top_bits;

    GK_DEVICE Constants(const Params& p, Seat)
        : top_bits(p.weights.type == DType::packed_i8 ? 0x80808080 : 0) {}
  };

  uint32_t top_bits;
  float zeros[kLaneWeights], scales[kLaneWeights];

  GK_DEVICE ByteDecoder(const Params& p, Constants constants, const LaneBits& raw,
                        const LaneBits& zero_points)
      : top_bits(constants.top_bits) {
    raw.convert(weight_scale_type<T>(p), scales);
#pragma unroll
    for (int i = 0; i < kLaneWeights; ++i)
      zeros[i] = __uint_as_float(kBaseBits | (top_bits & 0xff) | zero_points.bits[i]);
  }

  GK_DEVICE float2 levels(uint32_t four, int pair, int row) const {
    if constexpr (kAreIntegers) {
      const auto level = [&](int byte) {
        return __uint_as_float(__byte_perm(four ^ top_bits, kBaseBits, 0x7440 | byte)) - zeros[row];
      };
      return {level(2 * pair), level(2 * pair + 1)};
    } else {
      const uint32_t halves = cuda::fp8_pair_to_f16(DType::e4m3, four, pair);
      return __half22float2(InPairs<DType::f16>::pair_of(halves));
    }
  }

  GK_DEVICE void decode(uint2 codes, int row, uint32_t (&pairs)[4]) const {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const float2 two = levels(j < 2 ? codes.x : codes.y, j % 2, row);
      pairs[j] = cuda::pack_16bit(T::kTokenType, __fmul_rn(two.x, scales[row]),
                                  __fmul_rn(two.y, scales[row]));
    }
  }

  GK_DEVICE static uint4 arrange(uint4 x) { return x; }
};

template <class T>
using DecoderOf = std::tuple_element_t<
    int(T::kOperands) - int(Operands::four_bit_levels),
    std::tuple<LookupDecoder<T>, WholeDecoder<T>,
               std::conditional_t<T::kScaleType == DType::f16, FusedDecoder<T>, FloatDecoder<T>>,
               Mxfp4Decoder<T>, Nvfp4Decoder<T>, ByteDecoder<T>, ByteDecoder<T>>>;

}  // namespace gk::portable
