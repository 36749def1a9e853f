// The ring of stages between the warps that load and those that multiply.
#pragma once

#include "hopper/params.h"
#include "hopper/traits.cuh"
#include "ptx/barrier.cuh"
#include "ptx/cluster.cuh"

namespace gk::hopper {

// One warp's position in the ring. Running addresses keep arithmetic off the main loop's path.
template <class T>
struct Ring {
  static constexpr int kScaleBytes = T::kScaleSets * T::kScaleSetBytes;

  const Params& params;
  uint32_t base;
  uint32_t operands = base;
  uint32_t scales = base + params.shared.scales;
  uint32_t filled = base + params.shared.barriers;
  uint32_t phase = 0;
  int stages_left = params.shared.stages;
  bool seen_filled = false;

  GK_DEVICE uint32_t emptied() const { return filled + 8; }
  // Counts the partial sums that arrive when K is split.
  GK_DEVICE uint32_t sums_arrived() const { return base + params.shared.barriers - 8; }

  // Asking while a product runs hides the barrier's latency from `wait_until_filled`.
  GK_DEVICE void peek() { seen_filled = ptx::test(filled, phase); }
  GK_DEVICE void wait_until_filled() const {
    if (!seen_filled) ptx::wait(filled, phase);
  }
  GK_DEVICE void wait_until_empty() const { ptx::wait(emptied(), phase ^ 1); }

  GK_DEVICE void advance() {
    const bool wraps = stages_left == 1;
    const int step = wraps ? 1 - params.shared.stages : 1;
    operands += step * T::kStageBytes;
    scales += step * kScaleBytes;
    filled += step * 16;
    stages_left -= step;
    phase ^= wraps;
    seen_filled = false;
  }

  // Paired blocks write into each other's stages, so both must hear that a stage is free.
  GK_DEVICE void release(uint32_t emptied_barrier, int lane) const {
    const int blocks = params.schedule.pairing == Pairing::none ? 1 : 2;
    const uint32_t target =
        blocks == 1 ? emptied_barrier : ptx::address_in(lane & 1, emptied_barrier);
    if (lane < blocks) ptx::arrive_in_cluster(target);
  }

  // By one warp, a stage to a lane.
  GK_DEVICE void init_barriers(int lane) const {
    constexpr int kScaleLanes = smaller(T::kTokens, 32) + smaller(T::kWeightScales, 32);
    const int blocks = params.schedule.pairing == Pairing::none ? 1 : 2;
    if (lane < params.shared.stages) {
      ptx::init_barrier(filled + 16 * lane, 1 + (T::kScaleSets ? kScaleLanes : 0));
      ptx::init_barrier(emptied() + 16 * lane, T::kWarps * blocks);
    }
    if (lane == 0) ptx::init_barrier(sums_arrived(), 1);
    ptx::publish_barriers();
  }
};

// Steps through the tiles of this block.
struct TileWalk {
  const Schedule& schedule;
  uint32_t item = ptx::cluster_index();
  Tile tile = {};
  bool found = false;

  GK_DEVICE void look() { found = schedule.find(item, ptx::cluster_rank(), tile); }
  GK_DEVICE void advance() {
    item += schedule.clusters;
    look();
  }
  GK_DEVICE KRange k_range() const { return schedule.k_range(ptx::cluster_rank()); }
};

}  // namespace gk::hopper
