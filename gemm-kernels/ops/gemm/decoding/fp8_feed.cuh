// Takes a warp's 4-bit codes from a stage to the register operand of its products, in FP8.
//
// A stage is one block of fp8_blocks.h. A lane takes 32 neighbouring codes of each of its rows, and
// looks them up in a table of 16 bytes. `cast_tokens` orders the tokens' columns to match.
#pragma once

#include "ops/gemm/decoding/feed.cuh"
#include "ops/gemm/fp8_blocks.h"

namespace gk::decoding {

// The tables that are known beforehand: for each zero point, then for each type and each halving.
struct Fp8Tables {
  static constexpr int kZeroPoints = 256, kHalvings = 16;
  static constexpr int kFirstType = int(DType::i4), kTypes = int(DType::nvfp4) - kFirstType + 1;

  alignas(16) uint8_t codes[kZeroPoints + kTypes * kHalvings][16] = {};

  static constexpr uint8_t rounded(float value) {
    float steps = (value < 0 ? -value : value) * 512;
    int code = value < 0 ? 0x80 : 0;
    for (; steps >= 16; steps /= 2) code += 8;
    const int below = int(steps);
    return code + below + (steps - below > 0.5f || (steps - below == 0.5f && below % 2));
  }

  constexpr Fp8Tables() {
    for (int code = 0; code < 16; ++code) {
      for (int point = 0; point < kZeroPoints; ++point) codes[point][code] = rounded(code - point);
      for (int i = 0; i < kTypes * kHalvings; ++i) {
        const float level = value_of_code(DType(kFirstType + i / kHalvings), code);
        codes[kZeroPoints + i][code] = rounded(level / (1 << i % kHalvings));
      }
    }
  }

  GK_DEVICE static int first_of(DType type) {
    return kZeroPoints + (int(type) - kFirstType) * kHalvings;
  }
};

static __device__ const Fp8Tables kFp8Tables;

GK_DEVICE uint32_t largest_of_four_lanes(uint32_t value) {
  value = larger(value, __shfl_xor_sync(~0u, value, 1));
  return larger(value, __shfl_xor_sync(~0u, value, 2));
}

// A lane's rows of codes.
template <class T>
struct LaneCodes {
  const uint32_t place, gap_bytes;

  GK_DEVICE LaneCodes(const WarpWeights& warp, int lane)
      : place(ptx::held(place_of<T::kCodeRowBytes>(warp.first + lane / 4, lane % 4), lane)),
        gap_bytes(warp.gap * T::kCodeRowBytes) {}

  // A code's low bits pick from both halves of a table, and its top bit between the two.
  GK_DEVICE void look_up(uint32_t stage, int row, auto table_of_step,
                         Fragments<T, 4>& fragments) const {
    const uint4 four = ptx::shared_at<uint4>(stage + place + row / 2 * 16 * T::kCodeRowBytes +
                                             row % 2 * gap_bytes);
    const uint32_t words[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      const uint4 table = table_of_step(step);
      const auto pick = [&](uint32_t places, uint32_t halves) {
        return ptx::permute(ptx::permute(table.x, table.y, places),
                            ptx::permute(table.z, table.w, places), halves);
      };
      // Unlike a shift, a dot product runs beside the permutations.
      const auto upper = [](uint32_t word) { return __dp2a_lo(word, 0x100u, 0u); };
      const uint32_t places = words[step] & 0x77777777;
      const uint32_t halves = ptx::masked_xor(words[step] >> 1, 0x44444444, 0x32103210);
      fragments[step][row / 2][row % 2] = pick(places, halves);
      fragments[step][row / 2][row % 2 + 2] = pick(upper(places), upper(halves));
    }
  }
};

// For one scale of `kScaleBytes` in each block, or several of e8m0. `prepare` needs nothing of a
// stage, so it can run while the one before is multiplied.
template <class T, int kScaleBytes>
class KnownTableFeed {
 public:
  static constexpr int kRows = 2 * T::kParts;

  GK_DEVICE KnownTableFeed(const Params& p, const WarpWeights& warp, int lane, auto row_of)
      : p_(p),
        codes_(warp, lane),
        loader_(p, warp.group, [&](int i) { return row_of(warp.run(i) + lane / 4); }),
        col_(warp.first_col + (kScaleBytes == 1 ? lane % 4 * 32 : 0)) {
    loader_.fetch(col_);
  }

  GK_DEVICE void prepare() {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const RawTerms raw = loader_[i];
      tables_[i] = Fp8Tables::first_of(p_.codes);
      if constexpr (kScaleBytes == 1) {
        const uint32_t largest = largest_of_four_lanes(raw.scale);
        factors_[i] = cuda::factor_of(DType::e8m0, largest);
        tables_[i] += smaller<uint32_t>(largest - raw.scale, Fp8Tables::kHalvings - 1);
      } else {
        factors_[i] = cuda::factor_of(kScaleBytes == 4              ? DType::f32
                                      : p_.scale_type == DType::f16 ? DType::f16
                                                                    : DType::bf16,
                                      raw.scale);
        if (p_.codes == DType::u4) tables_[i] = raw.zero_point;
      }
    }
    loader_.fetch(col_ += kFp8Block);
  }

  GK_DEVICE void decode(uint32_t stage, Fragments<T, 4>& fragments, float (&factors)[kRows]) const {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const uint4 table = ptx::load_vector(kFp8Tables.codes[tables_[i]]);
      codes_.look_up(stage, i, [&](int) { return table; }, fragments);
      factors[i] = factors_[i];
    }
  }

 private:
  const Params& p_;
  const LaneCodes<T> codes_;
  TermLoader<kRows, kScaleBytes, kScaleBytes != 1> loader_;
  int col_;
  uint32_t tables_[kRows];
  float factors_[kRows];
};

// For all other scales. It loads them only when it needs them, for want of registers.
template <class T>
class ComputedTableFeed {
 public:
  static constexpr int kRows = 2 * T::kParts;

  GK_DEVICE ComputedTableFeed(const Params& p, const WarpWeights& warp, int lane, auto row_of)
      : p_(p),
        codes_(warp, lane),
        loader_(p, warp.group, [&](int i) { return row_of(warp.run(i / 2) + lane / 4); }),
        col_(warp.first_col + lane % 4 * 32) {}

  GK_DEVICE void prepare() const {}

  GK_DEVICE void decode(uint32_t stage, Fragments<T, 4>& fragments, float (&factors)[kRows]) {
    loader_.fetch(col_);
    col_ += kFp8Block;
    const bool is_whole = p_.group_cols == kFp8Block;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const float scales[2] = {scale_of(p_, loader_[2 * i].scale),
                               scale_of(p_, loader_[2 * i + 1].scale)};
      const uint32_t largest =
          largest_of_four_lanes(larger(magnitude_bits(scales[0]), magnitude_bits(scales[1])));
      factors[i] = is_whole ? scales[0] : block_factor(largest);
      uint4 table;
      const auto table_of_step = [&](int step) {
        if (step == 0 || (step == 2 && p_.group_cols == 16))
          table = table_for(is_whole ? 1.0f : over_factor(scales[step / 2], factors[i]),
                            loader_[2 * i + step / 2].zero_point);
        return table;
      };
      codes_.look_up(stage, i, table_of_step, fragments);
    }
  }

 private:
  GK_DEVICE uint4 table_for(float ratio, float zero_point) const {
    const auto pair = [&](int code) {
      return cuda::pack_fp8(DType::e4m3, __fmul_rn(p_.levels[code] - zero_point, ratio),
                            __fmul_rn(p_.levels[code + 1] - zero_point, ratio));
    };
    const auto four = [&](int code) { return pair(code) | pair(code + 2) << 16; };
    return {four(0), four(4), four(8), four(12)};
  }

  const Params& p_;
  const LaneCodes<T> codes_;
  TermLoader<2 * kRows, kAnySize, true, 16> loader_;
  int col_;
};

template <class T>
GK_DEVICE void with_fp8_feed(const Params& p, auto use) {
  if (p.way == plan::Decoding::fp8_computed) return use.template operator()<ComputedTableFeed<T>>();
  if (p.scale_bytes == 1) return use.template operator()<KnownTableFeed<T, 1>>();
  if (p.scale_bytes == 2) return use.template operator()<KnownTableFeed<T, 2>>();
  use.template operator()<KnownTableFeed<T, 4>>();
}

}  // namespace gk::decoding
