// The warps that load scales, one for each operand. Scales keep the caller's type and strides, and
// reach a stage in fp32.
#pragma once

#include <type_traits>

#include "device/convert.cuh"
#include "ops/gemm/hopper/stages.cuh"
#include "ptx/shared.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"

namespace gk::hopper {

static __device__ const float kNoScale = 1.0f;

GK_DEVICE const char* scale_at(const Scales& scales, int group, int row) {
  const int size = scales.present() * size_of(scales.type);
  return static_cast<const char*>(scales.present() ? scales.data : &kNoScale) +
         scales.offset(group, row, 0) * size;
}

// Where the scales of a tile's tokens or weights lie, a few for each lane.
template <class T, bool kOfWeights>
struct ScaleRows {
  static constexpr int kCount = kOfWeights ? T::kWeightScales : T::kTokens;
  static constexpr int kPerLane = ceil_div(kCount, 32);
  static constexpr int kPerHalf = kOfWeights && T::kGated ? kCount / 2 : kCount;

  const Scales* halves;
  const char* rows[kPerLane];
  const int lane;
  const int64_t& k_stride;

  GK_DEVICE ScaleRows(const Params& params, const Tile& tile, int own_lane)
      : halves(kOfWeights ? params.load.weight_scales : &params.load.token_scales),
        lane(own_lane),
        k_stride(params.load.scale_bytes_along_k[kOfWeights]) {
    const LoadParams& load = params.load;
    const int last_row = (kOfWeights ? load.weights : load.tokens).rows - 1;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const int entry = smaller(lane + 32 * i, kCount - 1);
      const int row = kOfWeights ? tile.col + entry % kPerHalf * T::kWeightsPerScale
                      : gathers_tokens<T>(params) ? load.gathered.source_of(tile, entry)
                                                  : tile.row + entry;
      rows[i] = scale_at(halves[kPerHalf == kCount ? 0 : entry / kPerHalf], tile.group,
                         smaller(row, last_row));
    }
    if (kOfWeights && halves->present() && tile.k_begin < tile.k_end)
      ptx::prefetch_to_l2(rows[0] + (128 * tile.k_begin >> k_shift()) * k_stride);
  }

  GK_DEVICE int k_shift() const { return smaller(halves->col_shift, 31); }

  GK_DEVICE bool are_fp32() const { return halves->type == DType::f32 || !halves->present(); }

  GK_DEVICE float read(int index, int64_t offset) const {
    return cuda::load_factor(rows[index] + offset, are_fp32() ? DType::f32 : halves->type, 0);
  }

  // The scales that lie `offset` bytes along K. Only fp32 ones are `kAsync`.
  template <bool kAsync>
  GK_DEVICE void copy(uint32_t set, int64_t offset) const {
    const uint32_t place = set + (kOfWeights ? T::kWeightScaleOffset : 0) + 4 * lane;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      if (32 * i + 32 > kCount && lane + 32 * i >= kCount) continue;
      if constexpr (kAsync) {
        ptx::copy_word_async(place + 128 * i, rows[i] + offset);
      } else {
        ptx::shared_at<float>(place + 128 * i) = read(i, offset);
      }
    }
  }

  GK_DEVICE void skip(int k_blocks) {
#pragma unroll
    for (const char*& row : rows) row += k_blocks * k_stride;
  }
};

template <class T, bool kOfWeights>
GK_DEVICE void gather_scales(const Params& params, Ring<T>& ring, const Tile& tile, int lane) {
  if (tile.k_begin == tile.k_end) return;
  const ScaleRows<T, kOfWeights> scales(params, tile, lane);
  const int k_shift = scales.k_shift();
  const int64_t k_stride = scales.k_stride;

  const auto fill_stages = [&]<bool kAsync>(std::bool_constant<kAsync>) {
#pragma unroll 1
    for (int k_block = tile.k_begin; k_block < tile.k_end; ++k_block, ring.advance()) {
      ring.wait_until_empty();
#pragma unroll 1
      for (int set = 0; set < T::kScaleSets; ++set) {
        const int index = T::kScaleSets == 1
                              ? k_block
                              : smaller(128 * k_block + 32 * set, params.load.k - 1) >> k_shift;
        scales.template copy<kAsync>(ring.scales() + set * T::kScaleSetBytes, index * k_stride);
      }
      if (scales.kCount >= 32 || lane < scales.kCount)
        kAsync ? ptx::arrive_after_copies(ring.filled()) : ptx::arrive(ring.filled());
    }
  };
  ptx::wait_for_predecessor();
  scales.are_fp32() ? fill_stages(std::true_type{}) : fill_stages(std::false_type{});
}

// Where a stage's scales are one run in memory. The copy engine moves aligned fours, so it begins
// up to three rows early, and the last few of a run that ends the operand come one by one.
template <class T, bool kOfWeights>
GK_DEVICE void stream_scales(const Params& params, Ring<T>& ring, const Tile& tile, int lane) {
  const Scales& scales = kOfWeights ? params.load.weight_scales[0] : params.load.token_scales;
  const int row = kOfWeights ? tile.col : tile.row;
  const int left_in_operand = (kOfWeights ? params.load.weights : params.load.tokens).rows - row;
  const int rows = kOfWeights ? smaller(left_in_operand, T::kWeights) : tile.rows;
  const uint32_t place = kOfWeights ? T::kWeightScaleOffset : 0;
  const int64_t first = tile.group * scales.batch_stride + row + tile.k_begin * scales.col_stride;
  const float* run = static_cast<const float*>(scales.data) + first;
  const auto count_from = [&](int early) {
    return rows > 0 ? smaller(round_up(early + rows, 4), early + left_in_operand) : 0;
  };

  // Small tiles feel every instruction here, so runs that are all alike get a loop of their own.
  const auto fill_stages = [&](auto are_alike) {
#pragma unroll 1
    for (int left = tile.k_end - tile.k_begin; left > 0;
         --left, run += scales.col_stride, ring.advance()) {
      const int early = are_alike ? first & 3 : reinterpret_cast<uintptr_t>(run) / 4 % 4;
      const int count = count_from(early), whole = count & ~3, bytes = 4 * whole;
      ring.wait_until_empty();
      // A warp's reads of the old scales can still be queued when its release arrives.
      ptx::order_before_copy_engine();
      if (bytes > 0 && ptx::elect_one())
        ptx::load_bytes(ring.scales() + place, ring.filled(), run - early, bytes);
      if constexpr (!are_alike) {
        if (whole + lane < count) {
          ptx::copy_word_async(ring.scales() + place + bytes + 4 * lane,
                               run - early + whole + lane);
          ptx::hold_until_copied(ring.filled());
        }
        __syncwarp();
      }
      if (ptx::elect_one()) ptx::arrive_expecting(ring.filled(), bytes);
    }
  };
  const bool are_alike = scales.col_stride % 4 == 0 && count_from(first & 3) % 4 == 0;
  ptx::wait_for_predecessor();
  are_alike ? fill_stages(std::true_type{}) : fill_stages(std::false_type{});
}

template <class T, bool kOfWeights>
GK_DEVICE void load_scales(const Params& params, Ring<T>& ring, const Tile& tile, int lane) {
  if (streams_scales<T, kOfWeights>(params)) {
    stream_scales<T, kOfWeights>(params, ring, tile, lane);
  } else {
    gather_scales<T, kOfWeights>(params, ring, tile, lane);
  }
}

}  // namespace gk::hopper
