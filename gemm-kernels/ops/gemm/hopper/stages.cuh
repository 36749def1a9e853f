// The ring of stages as a product uses it.
#pragma once

#include "device/ring.cuh"
#include "ops/gemm/hopper/params.h"
#include "ops/gemm/hopper/traits.cuh"
#include "ptx/grid.cuh"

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
    const int fills = quantizes_tokens<T>(params)
                          ? 1 + weight_lanes
                          : 2 + (T::kScaleSets ? token_lanes + weight_lanes : 0);
    const int first = params.schedule.splits > 1 ? -plan::kSplitBarriers : 0;
    init_barriers<T::kThreads / 32>(first, params.shared.stages, fills, T::kWarps * blocks, warp);
  }
};

}  // namespace gk::hopper
