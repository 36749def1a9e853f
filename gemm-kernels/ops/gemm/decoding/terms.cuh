// A lane's rows of a stage, and their scales and zero points. Those come straight from memory,
// whatever their strides.
#pragma once

#include "device/convert.cuh"
#include "ops/gemm/decoding/params.h"
#include "ptx/cache.cuh"
#include "ptx/integer.cuh"
#include "ptx/order.cuh"

namespace gk::decoding {

// Where a stage has the 16-byte `piece` of a row of codes, as the copy engine swizzles them.
template <int kRowBytes>
GK_DEVICE uint32_t place_of(int row, int piece) {
  constexpr int kPieces = smaller(kRowBytes / 16, 8);
  return row * kRowBytes + 16 * (piece ^ row % 8 * kPieces / 8);
}

// A warp's weights. Each part is two runs of eight, `gap` apart, and parts are 16 apart.
struct WarpWeights {
  int group, first_col;
  int first, gap;  // within the tile

  GK_DEVICE int run(int index) const { return first + index / 2 * 16 + index % 2 * gap; }
};

inline constexpr int kAnySize = 0;

struct RawTerms {
  uint32_t scale, zero_point;
};

// For any type, or none, without a branch.
GK_DEVICE float scale_of(const Params& p, uint32_t bits) {
  const bool is_e4m3 = p.scale_type == DType::e4m3;
  const uint32_t widened = cuda::fp8_pair_to_f16(DType::e4m3, bits, 0);
  const float half = cuda::factor_of(DType::f16, is_e4m3 ? widened : bits);
  const uint32_t shifted = bits == p.nan_scale ? ~0u : larger(bits * p.scale_factor, p.least_scale);
  return is_e4m3 || p.scale_type == DType::f16 ? half : float_of(shifted);
}

// Loads ahead for `kCount` weights. Each second one's column is `kSecondCol` further on.
template <int kCount, int kScaleBytes, bool kZeroPoints, int kSecondCol = 0>
class TermLoader {
 public:
  GK_DEVICE TermLoader(const Params& params, int group, auto row_of)
      : p_(params),
        scales_(p_.scales.data + group * p_.scales.batch_bytes),
        zero_points_(p_.zero_points.data + group * p_.zero_points.batch_bytes) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      rows_[i] = smaller(row_of(i), p_.last_row) >> p_.scales.row_shift;
      asm volatile("" : "+r"(rows_[i]));  // or it would be worked out again for each load
    }
  }

  GK_DEVICE void fetch(int col) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const uint32_t block = smaller(col + i % 2 * kSecondCol, p_.last_col) >> p_.scales.col_shift;
      const auto place = [&](const char* first, const cuda::ScaleRows& all) {
        return ptx::step_from(ptx::step_from(first, block, all.col_bytes), rows_[i], all.row_bytes);
      };
      const char* scale = place(scales_, p_.scales);
      fetched_[i] = {{load<uint8_t>(scale), load<uint16_t>(scale), load<uint32_t>(scale)}};
      if constexpr (kZeroPoints) {
        fetched_[i].zero_point = ptx::load_or_zero<uint8_t>(place(zero_points_, p_.zero_points),
                                                            p_.zero_points.data != nullptr);
      }
    }
  }

  GK_DEVICE RawTerms operator[](int i) const {
    const Fetched& own = fetched_[i];
    return {own.scale[0] | own.scale[1] | own.scale[2], own.zero_point};
  }

 private:
  struct Fetched {
    uint32_t scale[3] = {}, zero_point = 0;  // a load for each size, so that none waits for another
  };

  template <class Bits>
  GK_DEVICE uint32_t load(const char* place) const {
    if constexpr (kScaleBytes == sizeof(Bits)) return ptx::load_as_word<Bits>(place);
    if constexpr (kScaleBytes != kAnySize) return 0;
    return ptx::load_or_zero<Bits>(place, p_.scale_bytes == sizeof(Bits));
  }

  const Params& p_;
  const char *const scales_, *const zero_points_;
  uint32_t rows_[kCount];
  Fetched fetched_[kCount];
};

}  // namespace gk::decoding
