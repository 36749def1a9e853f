// The ring of stages between the warps that load and those that multiply.
#pragma once

#include "ops/gemm/hopper/params.h"
#include "ops/gemm/hopper/traits.cuh"
#include "ptx/barrier.cuh"
#include "ptx/cluster.cuh"
#include "ptx/grid.cuh"
#include "ptx/wgmma.cuh"

namespace gk::hopper {

// Whether the copy engine brings an operand's scales.
template <class T, bool kOfWeights>
GK_DEVICE bool streams_scales(const Params& params) {
  if constexpr (!T::kStreamsScales || (kOfWeights && T::kWeightsPerScale > 1)) return false;
  return kOfWeights ? params.load.weight_scales_are_runs : params.load.token_scales_are_runs;
}

// Where a block's shared memory holds what.
template <class T>
struct Stages {
  uint32_t operands, scales, barriers;

  GK_DEVICE explicit Stages(const plan::SharedLayout& layout) {
    extern __shared__ __align__(1024) char shared[];
    operands = __cvta_generic_to_shared(shared);
    scales = operands + layout.scales;
    barriers = operands + layout.barriers;
  }

  // Counts the partial sums that arrive when K is split.
  GK_DEVICE uint32_t sums_arrived(int index) const { return barriers - 8 - 8 * index; }

  // By one thread of each warp: a warp sets up barriers one at a time, and slowly.
  GK_DEVICE void init_barriers(const Params& params, int warp) const {
    const int scale_lanes = (streams_scales<T, false>(params) ? 1 : smaller(T::kTokens, 32)) +
                            (streams_scales<T, true>(params) ? 1 : smaller(T::kWeightScales, 32));
    const int blocks = params.schedule.pairing == Pairing::none ? 1 : 2;
    const int fills = 2 + (T::kScaleSets ? scale_lanes : 0);
    const int first = params.schedule.splits > 1 ? -plan::kSplitBarriers : 0;
#pragma unroll 1
    for (int i = first + warp; i < 2 * params.shared.stages; i += T::kThreads / 32) {
      ptx::init_barrier(barriers + 8 * i, i < 0 ? 1 : i % 2 ? T::kWarps * blocks : fills);
    }
    ptx::publish_barriers();
  }
};

// One warp's position in the ring.
template <class T>
struct Ring {
  Stages<T> first;
  int stages;
  int stage = 0;
  uint32_t phase = 0;

  GK_DEVICE explicit Ring(const Params& params)
      : first(params.shared), stages(params.shared.stages) {}

  GK_DEVICE uint32_t operands() const { return first.operands + stage * T::kStageBytes; }
  GK_DEVICE uint32_t scales() const {
    return first.scales + stage * T::kScaleSets * T::kScaleSetBytes;
  }
  GK_DEVICE uint32_t filled() const { return first.barriers + 16 * stage; }
  GK_DEVICE void wait_until_empty() const { ptx::wait(filled() + 8, phase ^ 1); }

  GK_DEVICE void advance() {
    const bool wraps = ++stage == stages;
    stage = wraps ? 0 : stage;
    phase ^= wraps;
  }
};

// The ring as a warp that multiplies sees it.
template <class T>
struct MathRing : Ring<T> {
  uint32_t first_location;  // of the operands, for descriptors
  uint32_t first_release;   // the barrier that this lane tells, or 0
  bool seen_filled = false;

  // Values go through `held` lest the compiler work them out again in every step of the main loop.
  GK_DEVICE MathRing(const Params& params, int lane) : Ring<T>(params) {
    // Paired blocks write into each other's stages, so both must hear that a stage is free.
    const bool paired = params.schedule.pairing != Pairing::none;
    const uint32_t emptied = this->first.barriers + 8;
    first_release = held(lane > paired ? 0
                         : paired      ? ptx::address_in(lane & 1, emptied)
                                       : emptied,
                         lane);
    first_location = held(ptx::location_of(this->first.operands));
    this->first.scales = held(this->first.scales);
    this->first.barriers = held(this->first.barriers);
  }

  GK_DEVICE uint32_t location() const {
    return first_location + this->stage * (T::kStageBytes / 16);
  }

  // Asking while a product runs hides the barrier's latency from `wait_until_filled`.
  GK_DEVICE void peek() { seen_filled = ptx::test(this->filled(), this->phase); }
  GK_DEVICE void wait_until_filled() const { ptx::wait(this->filled(), this->phase); }

  GK_DEVICE void release(int stage) const {
    if (first_release) ptx::arrive_in_cluster(first_release + 16 * stage);
  }
};

}  // namespace gk::hopper
