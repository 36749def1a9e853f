// What each warp of a block with wide tiles does.
#pragma once

#include "ops/gemm/hopper/epilogue.cuh"
#include "ops/gemm/hopper/loader.cuh"
#include "ops/gemm/hopper/wide/finder.cuh"
#include "ops/gemm/hopper/wide/gather.cuh"
#include "ops/gemm/hopper/wide/head_start.cuh"
#include "ops/gemm/hopper/wide/loop.cuh"
#include "ops/gemm/hopper/wide/parcels.cuh"

namespace gk::hopper {

template <class T>
GK_DEVICE bool sends_parcels(const Params& params) {
  return !T::kGated && params.shared.has_parcels;
}

// By one thread of each warp.
template <class T>
GK_DEVICE void init_wide_barriers(const Params& params, int warp) {
  const int from_last = T::kThreads / 32 - 1 - warp;
  TileQueue<T>(params).init(warp);
  if (from_last < T::kWarpgroups) ParcelPlace<T>(params, from_last).init();
}

template <class T>
GK_DEVICE void run_wide_loaders(const Params& params, int warp, int lane) {
  Ring<T> ring(Stages<T>(params.shared), params.shared.stages);
  ring.skip(params.load.head_start);
  TileQueue<T> queue(params);
  if (!params.load.schedule_is_early) ptx::wait_for_predecessor();
  if (warp == 3) {
    find_tiles_and_load_scales<T>(params, ring, lane);
  } else if (warp == 2 && sends_parcels<T>(params)) {
    if constexpr (!T::kGated) ParcelSender<T>(params, lane).run(queue);
  } else {
    while (queue.next_to_load()) {
      if (warp == 0) {
        load_weights<T>(params, ring, queue.tile, queue.is_first());
      } else if (gathers_tokens<T>(params)) {
        if constexpr (T::kCanGather) gather_tokens<T>(params, ring, queue.tile, warp - 1, lane);
      } else if (warp == 1) {
        load_tokens<T>(params, ring, queue.tile);
      }
    }
  }
}

// Returns false after the last tile.
template <class T>
GK_DEVICE bool take_tile(TileQueue<T>& queue) {
  if (!__any_sync(~0u, queue.next())) return false;
  if (queue.is_first()) {
    ptx::wait_for_predecessor();
    ptx::admit_successor();
  }
  return true;
}

template <class T>
GK_DEVICE bool has_no_rows(Seat seat, int rows) {
  return !is_half<T>(rows) && seat.warp / 4 * 64 >= rows;
}

// A tile's last parcel is packed beside the next tile's first products.
template <class T>
GK_DEVICE void multiply_into_parcels(const Params& params, MathRing<T>& ring, Seat seat) {
  constexpr int kLast = T::kParts - 1;
  TileQueue<T> queue(params);
  ParcelPacker<T> packer(params, seat.warp);
  Sums<T> sums;
  bool holds_parcel = false;
  const auto pack_last = [&] {
    if (holds_parcel) packer.pack(sums[kLast]);
  };
  const auto pack_first = [&] { packer.pack(sums[0]); };

  while (true) {
    const bool has_tile = take_tile(queue);
    const int stages = params.schedule.k_blocks, rows = held(queue.tile.rows);
    const int lead = scale_lead(params.load, queue.tile);
    const bool is_idle = !has_tile || has_no_rows<T>(seat, rows);
    if (is_idle) {
      pack_last();
      if (!has_tile) break;
      skip_stages(ring, stages);
#pragma unroll 1
      for (int part = 0; part < T::kParts; ++part) packer.skip();
    } else if (is_half<T>(rows)) {
      multiply_wide_tile<T, T::kHalvesTiles>(sums, ring, seat, lead, stages, pack_last, pack_first);
    } else {
      multiply_wide_tile<T, false>(sums, ring, seat, lead, stages, pack_last, pack_first);
    }
    holds_parcel = !is_idle;
  }
}

template <class T>
GK_DEVICE void multiply_into_swiglu(const Params& params, MathRing<T>& ring, Seat seat) {
  const auto nothing = [] {};
  TileQueue<T> queue(params);
  while (take_tile(queue)) {
    const int stages = params.schedule.k_blocks, lead = scale_lead(params.load, queue.tile);
    Sums<T> sums, own;
    if (is_half<T>(held(queue.tile.rows))) {
      multiply_wide_tile<T, true>(own, ring, seat, lead, stages, nothing, nothing);
      join_halves<T>(params, own[1], sums, seat.anew());
      finish_plain_swiglu<T>(params, sums, queue.tile, seat.anew());
    } else {
      multiply_wide_tile<T, false>(own, ring, seat, lead, stages, nothing, nothing);
      finish_plain_swiglu<T>(params, own, queue.tile, seat.anew());
    }
  }
}

template <class T>
GK_DEVICE void multiply_and_finish(const Params& params, MathRing<T>& ring, Seat seat) {
  TileQueue<T> queue(params);
  while (take_tile(queue)) {
    const Tile& tile = queue.tile;
    Epilogue<T>(params, seat.anew()).begin(tile);
    const int stages = held(tile.k_end - tile.k_begin), rows = held(tile.rows);
    const int lead = scale_lead(params.load, tile);
    const auto nothing = [] {};
    Sums<T> sums, own;
    if (stages == 0 || has_no_rows<T>(seat, rows)) {
      skip_stages(ring, stages);
#pragma unroll
      for (auto& part : sums) clear_here(part);
    } else if (is_half<T>(rows)) {
      if constexpr (T::kHalvesTiles) {
        multiply_wide_tile<T, true>(own, ring, seat, lead, stages, nothing, nothing);
        join_halves<T>(params, own[1], sums, seat.anew());
      }
    } else {
      multiply_wide_tile<T, false>(own, ring, seat, lead, stages, nothing, nothing);
      const Unaligned<T> copy(seat.lane);
#pragma unroll
      for (int i = 0; i < T::kParts * T::kSums; ++i)
        sums[i / T::kSums][i % T::kSums] = copy(own[i / T::kSums][i % T::kSums]);
    }
    Epilogue<T>(params, seat.anew()).finish(sums, tile, nullptr);
  }
}

// ptxas gives a main loop the right registers only if the epilogue beside it is small. So the
// common epilogues have loops of their own.
template <class T>
GK_DEVICE void run_wide_math(const Params& params, Seat seat) {
  MathRing<T> ring = math_ring<T>(params, seat);
  if constexpr (!T::kGated) {
    if (sends_parcels<T>(params)) return multiply_into_parcels<T>(params, ring, seat);
  } else if (is_plain_swiglu<T>(params.epilogue)) {
    return multiply_into_swiglu<T>(params, ring, seat);
  }
  multiply_and_finish<T>(params, ring, seat);
}

}  // namespace gk::hopper
