// The Hopper kernel: warpgroups that multiply and finish tiles, fed by one that loads.
#pragma once

#include "hopper/epilogue.cuh"
#include "hopper/instances.h"
#include "hopper/loader.cuh"
#include "hopper/mainloop.cuh"
#include "hopper/scale_loader.cuh"

namespace gk::hopper {

template <class T>
GK_DEVICE void run_loaders(const Params& params, int warp, int lane) {
  if (warp == 0) {
    if (ptx::elect_one()) { load_weights<T>(params);
    }
  } else if (warp == 3) {
    if (ptx::elect_one()) load_tokens<T>(params);
  } else if constexpr (T::kScaleSets > 0) {
    if (warp == 1) load_scales<T, false>(params, lane);
    if (warp == 2) load_scales<T, true>(params, lane);
  }
}

template <class T>
GK_DEVICE void run_math(const Params& params, Seat seat) {
  MathRing<T> ring(params, seat.lane);
  Epilogue<T> epilogue(params, seat);
  TileWalk walk{params.schedule};
  const KRange range = walk.k_range();
  if (!params.load.schedule_is_early) ptx::wait_for_predecessor();
  while (__any_sync(~0u, walk.next())) {
    ptx::wait_for_predecessor();
    if (!(params.knobs & 3)) ptx::admit_successor();
    if (threadIdx.x == 0) trace(params, 1);  // TRACE
    const auto begun = epilogue.begin(walk.tile);
    if (params.trace) { ring.wait_until_filled(); if (threadIdx.x == 0) trace(params, 3); }  // TRACE
    Sums<T> sums;
    multiply_tile<T>(params, sums, ring, seat, walk.tile, range.end - range.begin);
    if (threadIdx.x == 0) trace(params, 4);  // TRACE
    epilogue.finish(sums, walk.tile, begun);
    if (threadIdx.x == 0) trace(params, 7);  // TRACE
  }
  ptx::wait_for_store_reads();
  if (threadIdx.x == 0) trace(params, 6);  // TRACE
  // The partner's releases land in this block's shared memory, so that must outlive them.
  if (params.schedule.pairing != Pairing::none) ptx::sync_cluster();
}

// The argument is cold in the constant cache, and code that branches on it would take its misses
// one after the other. Here each warp touches other lines, and the maps start on their way too.
template <class T>
GK_DEVICE bool warm_params(const Params& params, int warp) {
  constexpr int kLineWords = 16, kLines = offsetof(Params, token_maps) / 4 / kLineWords;
  if (warp == T::kWarps && ptx::elect_one()) {
    ptx::prefetch_map(params.weight_maps[0].whole);
    ptx::prefetch_map(params.token_maps.whole);
  }
  uint32_t any = 0;
#pragma unroll
  for (int first = 0; first < kLines; first += T::kThreads / 32) {
    any |= reinterpret_cast<const uint32_t*>(&params)[smaller(first + warp, kLines - 1) * kLineWords];
  }
  return any;
}

template <int kIndex>
__global__ void __launch_bounds__(Traits<kIndex>::kThreads, Traits<kIndex>::kBlocksPerSm)
    multiply(const __grid_constant__ Params params) {
  using T = Traits<kIndex>;
  const int warp = held(threadIdx.x / 32), lane = threadIdx.x % 32;

  long long t0; asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(t0));  // TRACE
  const bool touched = warm_params<T>(params, warp);
  if (ptx::elect_one()) Stages<T>(params.shared).init_barriers(params, warp);
  __syncthreads_or(touched);  // keeps the loads alive
  if (threadIdx.x == 0 && params.trace) params.trace[blockIdx.x * 8] = t0, trace(params, 5);  // TRACE
  if (params.schedule.splits > 1 || params.schedule.pairing != Pairing::none) ptx::sync_cluster();

  if (warp >= T::kWarps) {
    if constexpr (T::kMovesRegisters) ptx::shrink_registers<T::kLoaderRegisters>();
    run_loaders<T>(params, warp - T::kWarps, lane);
  } else {
    if constexpr (T::kMovesRegisters) ptx::grow_registers<T::kMathRegisters>();
    run_math<T>(params, {warp, lane});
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
