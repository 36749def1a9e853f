// The kernel for many rows. All threads load a ring of stages, and each warp multiplies its part of
// the tile. Every instance sums in the same order, so it is batch-invariant.
#include "portable/epilogue.cuh"
#include "portable/instances.h"
#include "portable/warp_tile.cuh"
#include "ptx/barrier.cuh"
#include "ptx/grid.cuh"

namespace gk::portable {
namespace {

// Leaves the tile's sums at the start of shared memory.
template <class T>
GK_DEVICE void multiply_tiled(const Params& p, const Tile& tile) {
  static_assert(T::kTokens * T::kStagedRowBytes <= kStages * T::kStageBytes);
  using Scales = ScaleLoader<std::conditional_t<T::kScaleSets == 0, void, T>>;
  using Tokens =
      std::conditional_t<T::kWidensTokens, WideningLoader<T>, StageLoader<T, T::kTokens>>;
  using Weights =
      std::conditional_t<WarpTile<T>::kByK, SquareLoader<T>, StageLoader<T, T::kWeights>>;
  WarpTile<T> warp;
  Tokens tokens(p.tokens, tile.group, tile.row, tile.row + tile.rows);
  const Weights weights(p.weights, tile.group, tile.col, p.weights.count);
  Scales scales(p, tile);
  const int end_byte = smaller(tile.k_end * kRowBytes, p.tokens.bytes);
  const auto stage_at = [](int slot) { return shared_memory() + slot * T::kStageBytes; };
  const auto scales_at = [&](int slot) { return stage_at(kStages) + slot * Scales::kBytes; };
  const auto load_weights = [&](int slot, int k_block) {
    weights.load(stage_at(slot) + T::kWeightOffset, k_block, end_byte);
  };
  const auto load_tokens = [&](int slot, int k_block) {
    if constexpr (!T::kWidensTokens) tokens.load(stage_at(slot), k_block, end_byte);
    ptx::commit_copies();
  };
  // These pass through registers, a stage behind the copies.
  const auto fetch = [&](int k_block) {
    scales.fetch(k_block, p.k);
    if constexpr (T::kWidensTokens) tokens.fetch(k_block, p.tokens.bytes);
  };
  const auto store = [&](int slot) {
    scales.store(scales_at(slot));
    if constexpr (T::kWidensTokens) tokens.store(stage_at(slot));
  };
  // Afterwards the next stage is whole, and the copies may overwrite the one before.
  const auto meet = [] {
    ptx::wait_for_copies_but<kStages - 2>();
    ptx::sync_from_anywhere();
  };
  // Two warps share a tensor core. In step, both would leave it idle while they begin a stage, so
  // one of them meets the others before its last quarter.
  const bool lags = T::kScaleSets == 1 && T::kThreads > 128 && warp.seat.warp >= 4;

  fetch(tile.k_begin);
#pragma unroll
  for (int slot = 0; slot < kStages - 1; ++slot)
    load_weights(slot, tile.k_begin + slot), load_tokens(slot, tile.k_begin + slot);
  store(0);
  fetch(tile.k_begin + 1);
  if (lags) meet();

  int slot = 0, free_slot = kStages - 1;
#pragma unroll 1
  for (int k_block = tile.k_begin; k_block < tile.k_end; ++k_block) {
    const int next_slot = slot == kStages - 1 ? 0 : slot + 1;
    if (!lags) meet();
    const auto load_ahead = [&](int quarters) {
      if (quarters == 2) {
        load_weights(free_slot, k_block + kStages - 1);
      } else if (quarters == 3) {
        load_tokens(free_slot, k_block + kStages - 1);
        store(next_slot);
        if (lags) meet();
      } else if (quarters == 4) {
        fetch(k_block + 2);
      }
    };
    if (warp.first_token < tile.rows) {
      warp.multiply_any(p, stage_at(slot), scales_at(slot), p.zero, load_ahead);
    } else {
      load_ahead(2), load_ahead(3), load_ahead(4);
    }
    free_slot = slot, slot = next_slot;
  }
  if (!lags) meet();
  ptx::wait_for_copies();  // of zeros
  __syncthreads();
  warp.stage_sums(stage_at(0));
}

template <class T>
__global__ void __launch_bounds__(T::kThreads, T::kTokens > 64     ? 1
                                               : T::kScaleSets > 0 ? 2
                                                                   : 3)
    tiled_product(const __grid_constant__ Params p) {
  ptx::wait_for_predecessor();
  ptx::admit_successor();
  Tile tile;
  for (uint32_t item = blockIdx.x; p.schedule.find(item, 0, tile); item += gridDim.x) {
    p.schedule.set_k_range(tile, 0);
    multiply_tiled<T>(p, tile);
    __syncthreads();
    finish_tile<T>(p, tile, shared_memory(), 1);
    __syncthreads();
  }
}

struct Kernels {
  static constexpr bool kStreamed = false;
  template <class T>
  static constexpr auto of = tiled_product<T>;
};

}  // namespace

const void* tiled_kernel_of(int index) { return find_kernel<Kernels>(index); }

}  // namespace gk::portable
