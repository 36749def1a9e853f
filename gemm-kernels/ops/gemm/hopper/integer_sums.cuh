// Hands a tile's int32 sums to the epilogue.
#pragma once

#include "core/formats.h"
#include "device/convert.cuh"
#include "ops/gemm/hopper/params.h"
#include "ops/gemm/hopper/traits.cuh"
#include "ops/gemm/integers.h"

namespace gk::hopper {

// The scales of a thread's two tokens, read before the main loop. The weights' are column terms.
struct TokenScales {
  float of_half[2] = {1.0f, 1.0f};

  GK_DEVICE TokenScales(const LoadParams& load, const Tile& tile, Seat seat) {
    const Scales& scales = load.token_scales;
    if (!scales.present()) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row =
          smaller(tile.row + 16 * seat.warp + 8 * half + seat.lane / 4, load.tokens.rows - 1);
      of_half[half] =
          cuda::load_factor(scales.data, scales.type, scales.offset(tile.group, row, 0));
    }
  }
};

// For an int32 result, `sums` only carries the integers' bits.
template <class T>
GK_DEVICE void convert_sums(const Params& params, int32_t (&integers)[T::kParts][T::kSums],
                            const TokenScales& scales, Sums<T>& sums) {
  static_assert(!T::kSwapped && !T::kCanSplit && !T::kGated);
  const auto for_each_sum = [](auto visit) {
#pragma unroll
    for (int i = 0; i < T::kParts * T::kSums; ++i) visit(i / T::kSums, i % T::kSums);
  };
  if (params.epilogue.counts_bits) {
    for_each_sum([&](int part, int i) {
      integers[part][i] = differing_bits(params.load.k, integers[part][i]);
    });
  }
  if (params.epilogue.out.type != DType::i32) {
    for_each_sum([&](int part, int i) {
      int32_t& sum = integers[part][i];
      sum = __float_as_int(__fmul_rn(float(sum), scales.of_half[i / 2 % 2]));
      asm volatile("" : "+r"(sum));  // in place, since no registers are free for a second copy
    });
  }
  for_each_sum([&](int part, int i) { sums[part][i] = __int_as_float(integers[part][i]); });
}

}  // namespace gk::hopper
