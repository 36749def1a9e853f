// The Hopper kernel: warpgroups that multiply and finish tiles, fed by one that loads.
#pragma once

#include <iterator>
#include <utility>

#include "ops/gemm/hopper/decoding_loop.cuh"
#include "ops/gemm/hopper/epilogue.cuh"
#include "ops/gemm/hopper/instances.h"
#include "ops/gemm/hopper/loader.cuh"
#include "ops/gemm/hopper/mainloop.cuh"
#include "ops/gemm/hopper/resident_tokens.cuh"
#include "ops/gemm/hopper/scale_loader.cuh"
#include "ops/gemm/hopper/term_prefetch.cuh"
#include "ops/gemm/hopper/tile_walk.cuh"
#include "ops/gemm/hopper/wide/roles.cuh"

namespace gk::hopper {

// Whole warps run these loops. With its lanes apart, a warp would poll a barrier instead of
// sleeping on it, and react some 200 cycles later.
template <class T>
GK_DEVICE void run_loaders(const Params& params, int warp, int lane) {
  Ring<T> ring(Stages<T>(params.shared), params.shared.stages);
  TileWalk<T> walk(params, T::kWarps + warp);
  if (!params.load.schedule_is_early) ptx::wait_for_predecessor();
  if (T::kTakesGroupMaps && warp < 2) acquire_group_maps(params.load, warp == 0);
  if constexpr (T::kCanQuantize) {
    if (warp % 2 == 1 && quantizes_tokens<T>(params))
      return ResidentTokens<T>(params).measure(warp / 2, lane);
  }
  while (walk.next()) {
    if (warp == 0) {
      load_weights<T>(params, ring, walk.tile, walk.is_first());
    } else if (warp == 1) {
      if constexpr (T::kDecodes && !is_fp8(T::kTokenType))
        prefetch_tile_terms<T>(params, walk.tile, lane);
      load_tokens<T>(params, ring, walk.tile);
    } else if constexpr (T::kLendsStage) {
      if (warp == 2)
        LentStage<T>(params, walk.tile).store(params, walk.tile, ring.stage, ptx::lane_index());
    } else if constexpr (T::kScaleSets > 0) {
      if (warp == 2) {
        load_scales<T, true>(params, ring, walk.tile, lane);
      } else {
        load_scales<T, false>(params, ring, walk.tile, lane);
      }
    }
  }
}

// Each main loop ends with its own copy of this. Where two loops lead to one, ptxas no longer sees
// that their warps stay together, and keeps their addresses out of the uniform registers.
GK_DEVICE void end_math(const Params& params) {
  ptx::wait_for_store_reads();
  // The partner's releases land in this block's shared memory, so that must outlive them.
  if (params.schedule.pairing != Pairing::none) ptx::sync_cluster();
}

template <class T>
GK_DEVICE void run_math(const Params& params, Seat seat) {
  MathRing<T> ring = math_ring<T>(params, seat);
  if (seat.warp == 0 && ptx::elect_one()) prefetch_maps<T>(params);
  Epilogue<T> epilogue(params, seat);
  TileWalk<T> walk(params, seat.warp);
  if (!params.load.schedule_is_early) ptx::wait_for_predecessor();
  while (__any_sync(~0u, walk.next())) {
    if (walk.is_first()) {
      if constexpr (T::kResident) ResidentTokens<T>(params).quantize(walk.tile);
      ptx::wait_for_predecessor();
      ptx::admit_successor();
    }
    const auto begun = epilogue.begin(walk.tile);
    Sums<T> sums;
    if constexpr (T::kDecodes) {
      multiply_coded_tile<T>(params, sums, ring, seat, walk.tile);
      if (LentStage<T>(params, walk.tile).boxes == 0) ring.release(ring.stage);
      epilogue.finish(sums, walk.tile, ring.operands());
      ring.advance();
    } else {
      multiply_tile<T>(params, sums, ring, seat, walk.tile);
      if constexpr (T::kResident)
        ResidentTokens<T>(params).apply_factors(sums, seat.lane, walk.is_first());
      epilogue.finish(sums, walk.tile, begun);
    }
  }
  end_math(params);
}

template <class T>
__global__ void __launch_bounds__(T::kThreads, T::kBlocksPerSm)
    multiply(const __grid_constant__ Params params) {
  const int warp = held(threadIdx.x / 32);

  const bool touched =
      ptx::touch_argument<T::kDecodes ? offsetof(Params, token_maps) : offsetof(Params, decoding),
                          T::kThreads / 32>(&params, warp);
  if (ptx::elect_one()) {
    if constexpr (T::kWide) {
      if (warp == T::kWarps) prefetch_maps<T>(params);
      init_wide_barriers<T>(params, warp);
    }
    Stages<T>(params.shared).init(params, warp);
  }
  const HeadStart<T> head_start(params);
  __syncthreads_or(touched);  // keeps the loads alive
  if (T::kWide && !T::kGated && warp < 3 && params.load.head_start > 0)
    head_start.run(warp, ptx::lane_index());
  if (params.schedule.splits > 1 || params.schedule.pairing != Pairing::none) ptx::sync_cluster();

  if (warp >= T::kWarps) {
    if constexpr (T::kMovesRegisters) ptx::shrink_registers<T::kLoaderRegisters>();
    if constexpr (T::kWide) {
      run_wide_loaders<T>(params, warp - T::kWarps, ptx::lane_index());
    } else {
      run_loaders<T>(params, warp - T::kWarps, ptx::lane_index());
    }
    ptx::wait_for_predecessor();
    if (warp == T::kWarps) ptx::admit_successor();  // a block without a tile has not yet
    ptx::wait_for_copies();
  } else {
    if constexpr (T::kMovesRegisters) ptx::grow_registers<T::kMathRegisters>();
    const Seat seat = {warp, ptx::lane_index()};
    if constexpr (T::kWide) {
      run_wide_math<T>(params, seat);
      end_math(params);
    } else {
      if constexpr (T::kCanQuantize) {
        if (quantizes_tokens<T>(params)) return run_math<WithResidentTokens<T>>(params, seat);
      }
      run_math<T>(params, seat);
    }
  }
}

template <class Shard, int... kIndex>
const void* kernel_among(std::integer_sequence<int, kIndex...>, int index) {
  const void* kernels[] = {reinterpret_cast<const void*>(multiply<Traits<Shard, kIndex>>)...};
  return kernels[index];
}

template <class Shard>
const void* kernel_in(int index) {
  return kernel_among<Shard>(std::make_integer_sequence<int, std::size(Shard::kInstances)>{},
                             index);
}

}  // namespace gk::hopper
