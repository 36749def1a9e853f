// The Hopper kernel: warpgroups that multiply and finish tiles, fed by one that loads.
#pragma once

#include "hopper/epilogue.cuh"
#include "hopper/instances.h"
#include "hopper/loader.cuh"
#include "hopper/mainloop.cuh"

namespace gk::hopper {

template <class T>
GK_DEVICE void run_loaders(const Params& params, const Ring<T>& ring, int warp, int lane) {
  if (warp == 0) {
    if (ptx::elect_one()) load_operands<T>(params, ring);
  } else if (warp == 3) {
    prefetch_weights<T>(params, lane);
  } else if constexpr (T::kScaleSets > 0) {
    if (warp == 1) load_scales<T, false>(params, ring, lane);
    if (warp == 2) load_scales<T, true>(params, ring, lane);
  }
}

template <class T>
GK_DEVICE void run_math(const Params& params, Ring<T> ring, Seat seat) {
  const plan::SharedLayout& shared = params.shared;
  Slots<T> slots{ring.base + shared.staging + seat.warp * shared.slots * T::kSlotBytes,
                 shared.slots};
  if ((params.knobs & 32) && seat.warp / 4 == 1) ptx::arrive_named<256>(2);
  TileWalk walk = first_tile(params);
  const KRange range = walk.k_range();
  for (; __any_sync(~0u, walk.found); walk.advance()) {
    if (params.epilogue.has_column_terms && seat.warp == 0 && 8 * seat.lane < T::kColumns) {
      prefetch_column_terms(params.epilogue, walk.tile.group, walk.tile.col + 8 * seat.lane);
    }
    Sums<T> sums;
    multiply_tile<T>(sums, ring, seat, walk.tile, range.end - range.begin);
    if ((params.knobs & 2) && walk.item + params.schedule.clusters >=
                                  params.schedule.col_items * params.schedule.table.capacity)
      ptx::admit_successor();
    finish_tile<T>(params, sums, ring, slots, walk.tile, seat);
  }
  if ((params.knobs & 32) && seat.warp / 4 == 0) ptx::sync_named<256>(2);
  ptx::wait_for_store_reads();
  // The partner's releases land in this block's shared memory, so that must outlive them.
  if (params.schedule.pairing != Pairing::none) ptx::sync_cluster();
}

template <int kIndex>
__global__ void __launch_bounds__(Traits<kIndex>::kThreads, Traits<kIndex>::kBlocksPerSm)
    multiply(const __grid_constant__ Params params) {
  using T = Traits<kIndex>;
  extern __shared__ __align__(1024) char shared[];
  const Ring<T> ring{params, uint32_t(__cvta_generic_to_shared(shared))};
  // The shuffle tells the compiler that the value is the same in all lanes.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;

  if (warp == 0) ring.init_barriers(lane);
  __syncthreads();
  if (params.schedule.splits > 1 || params.schedule.pairing != Pairing::none) ptx::sync_cluster();

  if (warp >= T::kWarps) {
    if constexpr (T::kMovesRegisters) ptx::shrink_registers<T::kLoaderRegisters>();
    run_loaders<T>(params, ring, warp - T::kWarps, lane);
  } else {
    if constexpr (T::kMovesRegisters) ptx::grow_registers<T::kMathRegisters>();
    run_math<T>(params, ring, {warp, lane});
  }
}

template <int kShard, int kIndex = kShard>
const void* find_in_shard(int index) {
  if constexpr (kIndex >= plan::kInstanceCount) {
    return nullptr;
  } else {
    return index == kIndex ? reinterpret_cast<const void*>(multiply<kIndex>)
                           : find_in_shard<kShard, kIndex + kShards>(index);
  }
}

}  // namespace gk::hopper
