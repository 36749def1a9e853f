// The warps that fill the stages: one for the operands, one for each side's scales, and one that
// warms L2 while the predecessor still runs.
#pragma once

#include "cuda/convert.cuh"
#include "hopper/ring.cuh"
#include "ptx/grid.cuh"
#include "ptx/shared.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"

namespace gk::hopper {

// Waits for the predecessor, and finds the first tile meanwhile if that is allowed.
GK_DEVICE TileWalk first_tile(const Params& params) {
  TileWalk walk{params.schedule};
  if (!params.load.schedule_is_early) ptx::wait_for_predecessor();
  walk.look();
  ptx::wait_for_predecessor();
  return walk;
}

// Weights come as two boxes if they are gated or paired, and else as one.
template <class T>
struct WeightBoxes {
  const Params& params;

  GK_DEVICE bool halved() const { return T::kGated || params.schedule.pairing == Pairing::weights; }
  GK_DEVICE const CUtensorMap& map(int half) const {
    return params.weight_maps[T::kGated ? half : 0];
  }
  GK_DEVICE ptx::Box box(const Tile& tile, int k_block, int half) const {
    return {k_block * plan::kStageBytesOfK, tile.col + (T::kGated ? 0 : half * T::kWeights / 2),
            tile.group};
  }
  GK_DEVICE void prefetch(const Tile& tile, int k_block, uint64_t policy) const {
    ptx::prefetch_box(map(0), box(tile, k_block, 0), policy);
    if (halved()) ptx::prefetch_box(map(1), box(tile, k_block, 1), policy);
  }
};

// By one thread.
template <class T>
GK_DEVICE void load_operands(const Params& params, Ring<T> ring) {
  constexpr int kHalfWeights = T::kWeights / 2 * plan::kStageBytesOfK;
  constexpr int kHalfTokens = T::kTokens / 2 * plan::kStageBytesOfK;
  const WeightBoxes<T> weights{params};
  const Pairing pairing = params.schedule.pairing;
  const int rank = ptx::cluster_rank();
  const uint64_t weight_policy = ptx::cache_policy(params.load.weights_read_once);
  const uint64_t token_policy = ptx::cache_policy(false);

  TileWalk walk = first_tile(params);
  if (params.knobs & 1) ptx::admit_successor();
  const KRange range = walk.k_range();
  for (; walk.found; walk.advance()) {
    const Tile& tile = walk.tile;
#pragma unroll 1
    for (int k_block = range.begin; k_block < range.end; ++k_block, ring.advance()) {
      ring.wait_until_empty();
      const uint32_t stage = ring.operands, filled = ring.filled;
      ptx::arrive_expecting(filled, params.load.stage_bytes);

      if (pairing == Pairing::weights) {
        ptx::load_box_for_pair(stage + rank * kHalfWeights, filled, weights.map(rank),
                               weights.box(tile, k_block, rank), weight_policy);
      } else {
        ptx::load_box(stage, filled, weights.map(0), weights.box(tile, k_block, 0), weight_policy);
        if constexpr (T::kGated) {
          ptx::load_box(stage + kHalfWeights, filled, weights.map(1), weights.box(tile, k_block, 1),
                        weight_policy);
        }
      }

      ptx::Box tokens{k_block * plan::kStageBytesOfK, tile.row,
                      params.load.batched_tokens ? tile.group : 0};
      if (pairing == Pairing::tokens) {
        tokens.row += rank * T::kTokens / 2;
        ptx::load_box_for_pair(stage + T::kTokenOffset + rank * kHalfTokens, filled,
                               params.token_map, tokens, token_policy);
      } else {
        ptx::load_box(stage + T::kTokenOffset, filled, params.token_map, tokens, token_policy);
      }
      if ((params.knobs & 8) && k_block + params.load.prefetch_blocks < range.end) {
        weights.prefetch(tile, k_block + params.load.prefetch_blocks, weight_policy);
      }
    }
  }
  if (!(params.knobs & 2)) ptx::admit_successor();
}

// By one warp. Scales keep the caller's type and strides: they are widened on their way in.
template <class T, bool kOfWeights>
GK_DEVICE void load_scales(const Params& params, Ring<T> ring, int lane) {
  constexpr int kCount = kOfWeights ? T::kWeightScales : T::kTokens;
  constexpr int kPerLane = ceil_div(kCount, 32);
  constexpr int kPerHalf = kOfWeights && T::kGated ? kCount / 2 : kCount;
  if (lane >= kCount) return;

  const LoadParams& load = params.load;
  const Scales* halves = kOfWeights ? load.weight_scales : &load.token_scales;
  const DType type = halves[0].type;
  const int64_t k_stride = halves[0].col_stride * size_of(type);
  const int last_row = (kOfWeights ? load.weight_rows : load.token_rows) - 1;

  TileWalk walk = first_tile(params);
  const KRange range = walk.k_range();
  for (; walk.found; walk.advance()) {
    const char* rows[kPerLane];
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const int entry = smaller(lane + 32 * i, kCount - 1);
      const Scales& scales = halves[kPerHalf == kCount ? 0 : entry / kPerHalf];
      const int row = kOfWeights ? walk.tile.col + entry % kPerHalf * T::kWeightsPerScale
                                 : walk.tile.row + entry;
      rows[i] = static_cast<const char*>(scales.data) +
                scales.offset(walk.tile.group, smaller(row, last_row), 0) * size_of(type);
    }
#pragma unroll 1
    for (int k_block = range.begin; k_block < range.end; ++k_block, ring.advance()) {
      ring.wait_until_empty();
#pragma unroll 1
      for (int set = 0; set < T::kScaleSets; ++set) {
        const int64_t k = smaller(128 * k_block + 32 * set, load.k - 1);
        const int64_t offset = (T::kScaleSets == 1 ? k_block : k >> halves[0].col_shift) * k_stride;
        const uint32_t target =
            ring.scales + set * T::kScaleSetBytes + 4 * ((kOfWeights ? T::kTokens : 0) + lane);
        const auto for_each_entry = [&](auto copy) {
#pragma unroll
          for (int i = 0; i < kPerLane; ++i) {
            if (32 * i + 32 <= kCount || lane + 32 * i < kCount)
              copy(target + 128 * i, rows[i] + offset);
          }
        };
        if (type == DType::f32) {
          for_each_entry([](uint32_t to, const char* from) { ptx::copy_word_async(to, from); });
        } else {
          for_each_entry([&](uint32_t to, const char* from) {
            ptx::shared_at<float>(to) =
                type == DType::none ? 1.0f : cuda::load_factor(from, type, 0);
          });
        }
      }
      if (type == DType::f32) {
        ptx::arrive_after_copies(ring.filled);
      } else {
        ptx::arrive(ring.filled);
      }
    }
  }
  ptx::wait_for_copies();
}

// By one warp, without waiting. L2 is coherent, so this is safe even if the predecessor is still
// writing the weights; loading them into shared memory would not be.
template <class T>
GK_DEVICE void prefetch_weights(const Params& params, int lane) {
  if (lane == 0) {
    ptx::prefetch_map(params.weight_maps[0]);
    if constexpr (T::kGated) ptx::prefetch_map(params.weight_maps[1]);
    ptx::prefetch_map(params.token_map);
    if (params.epilogue.bulk_boxes) ptx::prefetch_map(params.out_map);
  }
  if (!params.load.schedule_is_early) return;

  const uint64_t policy = ptx::cache_policy(params.load.weights_read_once && !(params.knobs & 16));
  TileWalk walk{params.schedule};
  const KRange range = walk.k_range();
  int left = params.load.prefetch_blocks;
  for (walk.look(); walk.found && left > 0; walk.advance()) {
    const Scales& scales = params.load.weight_scales[0];
    if (scales.present()) {
      const int row =
          smaller(walk.tile.col + lane % 2 * (T::kColumns - 1), params.load.weight_rows - 1);
      const int64_t k_block = smaller(range.begin + lane / 2 * 8, range.end - 1);
      ptx::prefetch_to_l2(static_cast<const char*>(scales.data) +
                          scales.offset(walk.tile.group, row, 128 * k_block) *
                              size_of(scales.type));
    }
    const int end = smaller(range.end, range.begin + left);
    if (ptx::elect_one()) {
#pragma unroll 1
      for (int k_block = range.begin; k_block < end; ++k_block) {
        WeightBoxes<T>{params}.prefetch(walk.tile, k_block, policy);
      }
    }
    left -= end - range.begin;
  }
}

}  // namespace gk::hopper
