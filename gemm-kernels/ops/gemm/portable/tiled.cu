// The kernel for many rows. All threads load a ring of stages, and each warp multiplies its part of
// the tile. Every instance sums in the same order, so it is batch-invariant.
#include "ops/gemm/portable/instances.h"
#include "ops/gemm/portable/split_k.cuh"
#include "ops/gemm/portable/warp_tile.cuh"
#include "ptx/barrier.cuh"
#include "ptx/grid.cuh"

namespace gk::portable {
namespace {

template <class T>
GK_DEVICE auto weight_loader(const Params& p, const Tile& tile) {
  if constexpr (T::kBytesByK) {
    return PanelLoader<T>(p.weights, tile.group, tile.col);
  } else if constexpr (T::kTransposed) {
    return SquareLoader<T>(p.weights, tile.group, tile.col);
  } else {
    return StageLoader<T, T::kWeights>(p.weights, tile.group,
                                       [&](int row) { return p.weight_row(tile.col + row); });
  }
}

// Leaves the tile's sums at the start of shared memory.
template <class T>
GK_DEVICE void multiply_tiled(const Params& p, const Tile& tile) {
  static_assert(T::kTokens * T::kStagedRowBytes <= T::kStages * T::kStageBytes);
  constexpr bool kIsSmall = T::kThreads <= 128;
  using Scales = ScaleLoader<std::conditional_t<T::kScaleSets == 0, void, T>>;
  WarpTile<T> warp;
  const StageLoader<T, T::kTokens> tokens(
      p.tokens, tile.group, [&](int row) { return tile.row + smaller(row, tile.rows - 1); });
  const auto weights = weight_loader<T>(p, tile);
  Scales scales(p, tile);
  const int end_byte = smaller(tile.k_end * kRowBytes, p.tokens.bytes);
  const Piece piece;
  const uint32_t ring = ptx::held(shared_memory());
  const auto stage_at = [&](int slot) { return ring + slot * T::kStageBytes; };
  const auto scales_at = [&](int slot) { return stage_at(T::kStages) + slot * Scales::kBytes; };
  const auto load_weights = [&](int slot, int k_block) {
    weights.load(stage_at(slot) + T::kTokens * kRowBytes, piece, k_block, end_byte);
  };
  const auto load_tokens = [&](int slot, int k_block) {
    tokens.load(stage_at(slot), piece, k_block, end_byte);
    ptx::commit_copies();
  };
  // Afterwards the next stage is whole, and the copies may overwrite the one before.
  const auto meet = [] {
    ptx::wait_for_copies_but<T::kStages - 2>();
    ptx::sync_from_anywhere();
  };
  // Two warps share a tensor core. In step, both would leave it idle while they begin a stage, so
  // one of them meets the others before its last quarter.
  const bool lags = T::kScaleSets == 1 && !kIsSmall && warp.seat.warp >= 4;

  scales.fetch(tile.k_begin, p.k);
#pragma unroll
  for (int slot = 0; slot < T::kStages - 1; ++slot)
    load_weights(slot, tile.k_begin + slot), load_tokens(slot, tile.k_begin + slot);
  scales.store(scales_at(0));
  scales.fetch(tile.k_begin + 1, p.k);
  if (lags) meet();

  int slot = 0, free_slot = T::kStages - 1;
#pragma unroll 1
  for (int k_block = tile.k_begin; k_block < tile.k_end; ++k_block) {
    const int next_slot = slot == T::kStages - 1 ? 0 : slot + 1;
    if (!lags) meet();
    // A small tile's stages are short, so its loads cannot wait for a gap between products.
    const auto load_ahead = [&](int quarters) {
      if (quarters == (kIsSmall ? 0 : 2)) load_weights(free_slot, k_block + T::kStages - 1);
      if (quarters == (kIsSmall ? 0 : 3)) load_tokens(free_slot, k_block + T::kStages - 1);
      if (quarters == (kIsSmall ? 4 : 3)) scales.store(scales_at(next_slot));
      if (quarters == 3 && lags) meet();
      if (quarters == 4) scales.fetch(k_block + 2, p.k);
    };
    load_ahead(0);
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
__global__ void __launch_bounds__(T::kThreads, T::kBlocksPerSm)
    tiled_product(const __grid_constant__ Params p) {
  ptx::wait_for_predecessor();
  ptx::admit_successor();
  Tile tile;
  for (uint32_t item = blockIdx.x; p.schedule.find(item, 0, tile); item += gridDim.x) {
    p.schedule.set_k_range(tile, blockIdx.y);
    multiply_tiled<T>(p, tile);
    __syncthreads();
    finish_part<T>(p, tile, shared_memory());
    __syncthreads();
  }
}

struct Kernels {
  template <class T>
  static constexpr bool kHas = !T::kStreamed && !T::kDecodes;
  template <class T>
  static constexpr auto of = tiled_product<T>;
};

}  // namespace

const void* tiled_kernel_of(int index) { return find_kernel<Kernels>(index); }

}  // namespace gk::portable
