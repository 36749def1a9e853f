// Turns codes into their levels, exactly, as pairs of 16-bit floats.
//
// Weights stay as `Packed` holds them. Of 16 codes, the lane q of each four needs codes 2q and
// 2q + 1, which are pair 0, and the two that come eight later, which are pair 1.
#pragma once

#include "ops/gemm/cuda/code_pairs.cuh"
#include "ops/gemm/decoding/params.h"
#include "ptx/integer.cuh"
#include "ptx/order.cuh"

namespace gk::decoding {

template <DType kType>
using Pair = typename cuda::InPairs<kType>::Pair;

// One half of `bits`, twice, which costs an instruction that takes it nothing.
template <DType kType>
GK_DEVICE Pair<kType> twice(uint32_t bits, int half) {
  const Pair<kType> pair = cuda::InPairs<kType>::pair_of(bits);
  if constexpr (kType == DType::bf16) return half ? __high2bfloat162(pair) : __low2bfloat162(pair);
  if constexpr (kType == DType::f16) return half ? __high2half2(pair) : __low2half2(pair);
}

// The lowest eight bits of a subnormal bf16 count in equal steps, so a byte's upper code needs no
// shift, but no factor can make up for all of their smallness. In f16, codes are set into the
// mantissa of 1024.
template <DType kLevelType, int kBits>
struct IntegerLevels {
  static constexpr DType kType = kLevelType;
  static constexpr bool kHasZeroPoints = true, kIsBf16 = kType == DType::bf16;
  static constexpr uint32_t kMask = kBits == 4 ? 0x00f0000f : 0x00ff00ff;
  static constexpr float kShortfall = kIsBf16 ? kWholeShortfall : 1.0f;
  static constexpr uint32_t kFactors =
      kIsBf16 ? (kBits == 4 ? 0x7d007f00 : 0x7f007f00) : (kBits == 4 ? 0x2c003c00 : 0x3c003c00);
  // By which an upper code's addend differs.
  static constexpr float kUpperOffset = !kIsBf16 && kBits == 4 ? 1024 - 64 : 0;

  uint32_t selector, pattern;
  float offset;

  // Inverting its top bit makes a signed code an unsigned one whose zero point is in the middle.
  GK_DEVICE IntegerLevels(const Params& p, int lane) {
    const bool is_signed = p.codes == DType::i4 || p.codes == DType::packed_i8;
    const uint32_t top_bits = is_signed ? kMask & ~(kMask >> 1) : 0;
    selector = ptx::held(kBits == 4 ? lane % 4 * 0x101 : lane % 4 * 0x202 + 0x100, lane);
    pattern = ptx::held(top_bits | (kIsBf16 ? 0 : 0x64006400), lane);
    offset = (0x1p23f - (is_signed ? 1 << (kBits - 1) : 0) - (kIsBf16 ? 0 : 1024)) / kShortfall;
  }

  GK_DEVICE float addend(uint32_t zero_point) const {
    return __fmaf_rn(__uint_as_float(zero_point | 0x4b000000), -1.0f / kShortfall, offset);
  }

  GK_DEVICE Pair<kType> pair(uint4 codes, int which, Pair<kType> addends) const {
    using Pairs = cuda::InPairs<kType>;
    uint32_t bits = kBits == 4 ? ptx::permute(which ? codes.y : codes.x, 0, selector)
                    : which    ? ptx::permute(codes.z, codes.w, selector)
                               : ptx::permute(codes.x, codes.y, selector);
    bits = ptx::masked_xor(bits, kMask, pattern);
    if constexpr (kUpperOffset != 0)
      addends = __hadd2_rn(addends, __floats2half2_rn(0, kUpperOffset));
    return __hfma2(Pairs::pair_of(bits), Pairs::pair_of(kFactors), addends);
  }
};

// A lane's four codes of 4 bits, each in a byte of its own. Every second one is 16 times too large.
struct FourCodes {
  const uint32_t selector;

  GK_DEVICE explicit FourCodes(int lane) : selector(ptx::held(0x4400 + lane % 4 * 0x1111, lane)) {}

  GK_DEVICE uint32_t of(uint4 codes, uint32_t inverted) const {
    return (ptx::permute(codes.x, codes.y, selector) & 0xf00ff00f) ^ inverted;
  }

  // A pair's bytes times the halves of `factors`.
  GK_DEVICE uint32_t dot(uint4 codes, int which, uint32_t factors, uint32_t addend = 0,
                         uint32_t inverted = 0) const {
    const uint32_t four = of(codes, inverted);
    return which ? __dp2a_hi(factors, four, addend) : __dp2a_lo(factors, four, addend);
  }
};

struct E4m3Levels {
  static constexpr DType kType = DType::f16;
  static constexpr bool kHasZeroPoints = false;

  const uint32_t selector;

  GK_DEVICE E4m3Levels(const Params&, int lane)
      : selector(ptx::held(0x10 + lane % 4 * 0x22, lane)) {}

  GK_DEVICE Pair<kType> pair(uint4 codes, int which, Pair<kType>) const {
    const uint32_t two =
        which ? ptx::permute(codes.z, codes.w, selector) : ptx::permute(codes.x, codes.y, selector);
    return cuda::InPairs<kType>::pair_of(cuda::fp8_pair_to_f16(DType::e4m3, two, 0));
  }
};

}  // namespace gk::decoding
