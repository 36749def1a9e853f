// The warps that load scales, one for each operand. Scales keep the caller's type and strides, and
// reach a stage in fp32.
#pragma once

#include "cuda/convert.cuh"
#include "hopper/ring.cuh"
#include "ptx/shared.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"

namespace gk::hopper {

GK_DEVICE const char* scale_at(const Scales& scales, int group, int row, int64_t k) {
  return static_cast<const char*>(scales.data) +
         scales.offset(group, row, k) * size_of(scales.type);
}

// A scale to a lane at a time. With `kAsIs` they are fp32 and copied without waiting for them.
template <class T, bool kOfWeights, bool kAsIs>
GK_DEVICE void gather_scales(const Params& params, int lane) {
  constexpr int kCount = kOfWeights ? T::kWeightScales : T::kTokens;
  constexpr int kPerLane = ceil_div(kCount, 32);
  constexpr int kPerHalf = kOfWeights && T::kGated ? kCount / 2 : kCount;
  if (lane >= kCount) return;

  const LoadParams& load = params.load;
  const Scales* halves = kOfWeights ? load.weight_scales : &load.token_scales;
  const DType type = halves[0].type;
  const int64_t k_stride = halves[0].col_stride * size_of(type);
  const int last_row = (kOfWeights ? load.weights : load.tokens).rows - 1;
  const uint32_t place = (kOfWeights ? T::kWeightScaleOffset : 0) + 4 * lane;

  Ring<T> ring(params);
  for_each_tile(params, [&](const Tile& tile, KRange range) {
    struct {
      const char* of[kPerLane];
    } rows;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const int entry = smaller(lane + 32 * i, kCount - 1);
      const int row =
          kOfWeights ? tile.col + entry % kPerHalf * T::kWeightsPerScale : tile.row + entry;
      rows.of[i] = scale_at(halves[kPerHalf == kCount ? 0 : entry / kPerHalf], tile.group,
                            smaller(row, last_row), 0);
    }
    if (kOfWeights && type != DType::none && lane * T::kWeightsPerScale % 64 == 0) {
      ptx::prefetch_to_l2(rows.of[0] +
                          (128 * range.begin >> smaller(halves[0].col_shift, 31)) * k_stride);
    }
    return [=, &ring, &load] {
#pragma unroll 1
      for (int k_block = range.begin; k_block < range.end; ++k_block, ring.advance()) {
        ring.wait_until_empty();
#pragma unroll 1
        for (int set = 0; set < T::kScaleSets; ++set) {
          const int64_t k = smaller(128 * k_block + 32 * set, load.k - 1);
          const int64_t offset =
              (T::kScaleSets == 1 ? k_block : k >> halves[0].col_shift) * k_stride;
#pragma unroll
          for (int i = 0; i < kPerLane; ++i) {
            if (kCount > 32 && 32 * i + 32 > kCount && lane + 32 * i >= kCount) continue;
            const uint32_t target = ring.scales() + set * T::kScaleSetBytes + place + 128 * i;
            if constexpr (kAsIs) {
              ptx::copy_word_async(target, rows.of[i] + offset);
            } else {
              ptx::shared_at<float>(target) =
                  type == DType::none ? 1.0f : cuda::load_factor(rows.of[i] + offset, type, 0);
            }
          }
        }
        kAsIs ? ptx::arrive_after_copies(ring.filled()) : ptx::arrive(ring.filled());
      }
    };
  });
  ptx::wait_for_copies();
}

// By one thread, where a stage's token scales are one run in memory. The copy engine needs 16-byte
// alignment, so the run begins up to three rows early; see `token_scale_skew`.
template <class T>
GK_DEVICE void stream_token_scales(const Params& params) {
  const Scales& scales = params.load.token_scales;
  Ring<T> ring(params);
  for_each_tile(params, [&](const Tile& tile, KRange range) {
    const int first = tile.row & ~3;
    const int bytes = tile.rows > 0 ? 4 * round_up(tile.row - first + tile.rows, 4) : 0;
    const char* run = scale_at(scales, tile.group, first, int64_t{128} * range.begin);
    return [=, &ring, &scales, &params]() mutable {
#pragma unroll 1
      for (int left = range.end - range.begin; left > 0; --left, run += 4 * scales.col_stride) {
        ring.wait_until_empty();
        // A warp's reads of the old scales can still be queued when its release arrives.
        if (!(params.knobs & 1024)) ptx::order_before_copy_engine();
        ptx::arrive_expecting(ring.filled(), bytes);
        if (bytes > 0) ptx::load_bytes(ring.scales(), ring.filled(), run, bytes);
        ring.advance();
      }
    };
  });
}

template <class T, bool kOfWeights>
GK_DEVICE void load_scales(const Params& params, int lane) {
  if ((params.knobs & (kOfWeights ? 128 : 64)) || ((params.knobs & 256) && (kOfWeights || !params.load.token_scales_are_runs || T::kSwapped))) {
    if (lane >= (params.knobs & (kOfWeights ? 128 : 64) ? 1 : kOfWeights ? T::kWeightScales : T::kTokens)) return;
    Ring<T> ring(params);
    for_each_tile(params, [&](const Tile& tile, KRange range) { return [=, &ring] {
#pragma unroll 1
      for (int k = range.begin; k < range.end; ++k, ring.advance()) { ring.wait_until_empty(); ptx::arrive(ring.filled()); } }; });
  } else if (!kOfWeights && T::kStreamsScales && params.load.token_scales_are_runs) {
    if (ptx::elect_one()) stream_token_scales<T>(params);
  } else if ((kOfWeights ? params.load.weight_scales[0] : params.load.token_scales).type ==
             DType::f32) {
    gather_scales<T, kOfWeights, true>(params, lane);
  } else {
    gather_scales<T, kOfWeights, false>(params, lane);
  }
}

}  // namespace gk::hopper
