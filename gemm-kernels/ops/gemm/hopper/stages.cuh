// The ring of stages as a product uses it.
#pragma once

#include "device/ring.cuh"
#include "ops/gemm/hopper/params.h"
#include "ops/gemm/hopper/traits.cuh"
#include "ptx/grid.cuh"
#include "ptx/shared.cuh"

namespace gk::hopper {

template <class T>
using Ring = cuda::Ring<T::kStageBytes, T::kScaleSets * T::kScaleSetBytes>;
template <class T>
using MathRing = cuda::MathRing<T::kStageBytes, T::kScaleSets * T::kScaleSetBytes>;

// Whether the copy engine brings an operand's scales.
template <class T, bool kOfWeights>
GK_DEVICE bool streams_scales(const Params& params) {
  if constexpr (!T::kStreamsScales || (kOfWeights && T::kWeightsPerScale > 1)) return false;
  return kOfWeights ? params.load.weight_scales_are_runs : params.load.token_scales_are_runs;
}

template <class T>
GK_DEVICE bool quantizes_tokens(const Params& params) {
  return T::kCanQuantize && params.load.plain_input.x.present();
}

template <class T>
GK_DEVICE bool gathers_tokens(const Params& params) {
  return T::kCanGather && params.load.gathered.sources;
}

// The copy engine moves aligned fours. So in a wide tile's stages, this many rows' scales may come
// before those of its first.
GK_DEVICE int scale_lead(const LoadParams& load, const Tile& tile) {
  const uint32_t first = tile.group * uint32_t(load.token_scales.batch_stride) + tile.row;
  return load.has_like_runs() ? first % 4 : 0;
}

// One arrival for a warp, which counts once its stores and its asynchronous copies have landed.
GK_DEVICE void arrive_with_copies(uint32_t barrier) {
  ptx::hold_until_copied(barrier);
  __syncwarp();
  if (ptx::elect_one()) ptx::arrive(barrier);
}

// Where a block's shared memory holds what.
template <class T>
struct Stages : cuda::RingMemory {
  GK_DEVICE explicit Stages(const plan::SharedLayout& layout) {
    extern __shared__ __align__(1024) char shared[];
    operands = __cvta_generic_to_shared(shared);
    scales = operands + layout.scales;
    barriers = operands + layout.barriers;
  }

  // Counts the partial sums that arrive when K is split.
  GK_DEVICE uint32_t sums_arrived(int index) const { return single_barrier(index); }

  // By one thread of each warp.
  GK_DEVICE void init(const Params& params, int warp) const {
    const int token_lanes = streams_scales<T, false>(params) ? 1 : smaller(T::kTokens, 32);
    const int weight_lanes = streams_scales<T, true>(params) ? 1 : smaller(T::kWeightScales, 32);
    const int blocks = params.schedule.pairing == Pairing::none ? 1 : 2;
    const int fills = T::kWide ? 3 + gathers_tokens<T>(params)
                      : quantizes_tokens<T>(params)
                          ? 1 + weight_lanes
                          : 2 + (T::kScaleSets ? token_lanes + weight_lanes : 0);
    const int first = params.schedule.splits > 1 ? -plan::kSplitBarriers : 0;
    init_barriers<T::kThreads / 32>(first, params.shared.stages, fills, T::kWarps * blocks, warp);
  }
};

template <class T>
GK_DEVICE MathRing<T> math_ring(const Params& params, Seat seat) {
  return {Stages<T>(params.shared), params.shared.stages, params.schedule.pairing != Pairing::none,
          seat.lane};
}

}  // namespace gk::hopper
