// Ways to decode a word of eight 4-bit weights, each to the very bits that `dequantize` gives.
#pragma once

#include "portable/parts.cuh"

namespace gk::portable {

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

// Integer codes with scales of the tokens' type, two at a time in that type's own arithmetic.
template <DType kType, int kLaneWeights>
struct WholeDecoder : InPairs<kType> {
  using InPairs<kType>::pair_of, InPairs<kType>::scaled;
  using LaneBits = RawScales<kLaneWeights>;
  // With its bits inverted and set into the mantissa of a negative power of two, a code reads as
  // code - kOffset. Then kOffset - zero point is exact in bf16 too, for any zero point.
  static constexpr uint32_t kPattern = kType == DType::bf16 ? 0xc30fc30f : 0xe40fe40f;
  static constexpr float kOffset = kType == DType::bf16 ? 143.0f : 1039.0f;

  uint32_t pattern, addends[kLaneWeights], scales[kLaneWeights];

  GK_DEVICE static void load(LaneBits& raw, DType, auto address_of) {
    raw.template load_as<uint16_t>(address_of);
  }

  GK_DEVICE WholeDecoder(const Params& p, const LaneBits& raw, const LaneBits& zero_points) {
    // Inverting its top bit makes int4 a uint4 whose zero point is 8.
    const bool is_signed = p.weights.type == DType::i4;
    pattern = kPattern ^ (is_signed ? 0x00080008 : 0);
    const float offset = 0x1p23f + kOffset - (is_signed ? 8 : 0);
#pragma unroll
    for (int i = 0; i < kLaneWeights; ++i) {
      const float addend = offset - __uint_as_float(zero_points.bits[i] | 0x4b000000);
      addends[i] = cuda::pack_16bit(kType, addend, addend);
      scales[i] = __byte_perm(raw.bits[i], 0, 0x1010);
    }
  }

  GK_DEVICE void decode(uint32_t codes, int row, uint32_t (&pairs)[4]) const {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      uint32_t shifted;
      asm("lop3.b32 %0, %1, 0x000f000f, %2, 0x6a;"
          : "=r"(shifted)
          : "r"(codes >> 4 * j), "r"(pattern));
      pairs[j] = scaled(__hadd2_rn(pair_of(shifted), pair_of(addends[row])), scales[row]);
    }
  }
};

// e2m1 codes with e8m0 scales, in bf16, which holds every such scale.
template <int kLaneWeights>
struct Mxfp4Decoder : InPairs<DType::bf16> {
  using LaneBits = RawScales<kLaneWeights>;
  // One product copies a code to where a bf16 has its sign, and to where its exponent meets its
  // mantissa. Those bits read as the level over 2^126.
  static constexpr uint32_t kTwoPlaces = 1 << 12 | 1 << 6, kKept = 0x81c081c0;
  static constexpr uint32_t kRebias = 0x7e807e80;

  uint32_t scales[kLaneWeights];

  GK_DEVICE static void load(LaneBits& raw, DType, auto address_of) {
    raw.template load_as<uint8_t>(address_of);
  }

  GK_DEVICE Mxfp4Decoder(const Params&, const LaneBits& raw, const LaneBits&) {
#pragma unroll
    for (int i = 0; i < kLaneWeights; ++i)
      scales[i] =
          __byte_perm(__float_as_uint(cuda::factor_of(DType::e8m0, raw.bits[i])), 0, 0x3232);
  }

  GK_DEVICE void decode(uint32_t codes, int row, uint32_t (&pairs)[4]) const {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const int nibble = j % 2 * 4;
      const uint32_t two = codes >> j / 2 * 8 & 0x000f000f << nibble;
      const uint32_t tiny = two * (kTwoPlaces >> nibble) & kKept;
      pairs[j] = scaled(__hmul2_rn(pair_of(tiny), pair_of(kRebias)), scales[row]);
    }
  }
};

// Any codes and scales, in fp32. The levels are a table in shared memory, and the whole numbers
// from -255 on come before them, so that a zero point only moves the table's start.
template <DType kType, int kLaneWeights>
struct TableDecoder {
  using LaneBits = RawScales<kLaneWeights>;
  static constexpr int kBefore = 255;
  static_assert(4 * (kBefore + 16) <= plan::PortableInstance::kLevelBytes);

  uint32_t tables[kLaneWeights];
  float scales[kLaneWeights];

  GK_DEVICE static void write_table(const Params& p) {
#pragma unroll 1
    for (int i = threadIdx.x; i < kBefore + 16; i += blockDim.x)
      ptx::shared_at<float>(shared_memory() + 4 * i) =
          i < kBefore ? i - kBefore : p.levels[i - kBefore];
  }

  GK_DEVICE static void load(LaneBits& raw, DType type, auto address_of) {
    raw.load(type, address_of);
  }

  GK_DEVICE TableDecoder(const Params& p, const LaneBits& raw, const LaneBits& zero_points) {
    raw.convert(p.weight_scales.type, scales);
#pragma unroll
    for (int i = 0; i < kLaneWeights; ++i)
      tables[i] = shared_memory() + 4 * (kBefore - zero_points.bits[i]);
  }

  GK_DEVICE void decode(uint32_t codes, int row, uint32_t (&pairs)[4]) const {
    // A dot product picks a byte, multiplies it by 4 and adds the table's address, all at once.
    const auto value = [&](uint32_t bytes, int j) {
      const uint32_t address = __dp4a(bytes & 0x0f0f0f0f, 4u << 8 * j, tables[row]);
      return __fmul_rn(ptx::shared_at<float>(address), scales[row]);
    };
#pragma unroll
    for (int j = 0; j < 4; ++j)
      pairs[j] = cuda::pack_16bit(kType, value(codes, j), value(codes >> 4, j));
  }

  GK_DEVICE static uint4 arrange(uint4 x) { return x; }
};

template <class T>
using DecoderOf = std::conditional_t<
    T::kOperands == Operands::four_bit_whole, WholeDecoder<T::kTokenType, T::kLaneWeights>,
    std::conditional_t<T::kOperands == Operands::mxfp4, Mxfp4Decoder<T::kLaneWeights>,
                       TableDecoder<T::kTokenType, T::kLaneWeights>>>;

}  // namespace gk::portable
