// The sparse product: a block takes a tile and a range of K through a ring of stages.
#include "device/runtime.h"
#include "ops/sparse/cuda/epilogue.cuh"
#include "ops/sparse/cuda/warp_tile.cuh"
#include "ptx/grid.cuh"

namespace gk::cuda::sparse {
namespace {

// Blocks that run together take this many tiles of tokens, so that both sides stay in L2.
constexpr uint32_t kBand = 16;

template <class T>
GK_DEVICE Corner corner_of(const Params& p, uint32_t tile) {
  const uint32_t first = tile / p.weight_tiles / kBand * kBand;
  const uint32_t height = smaller(p.token_tiles - first, kBand);
  const uint32_t within = tile - first * p.weight_tiles;
  return {int64_t{within / height} * T::kWeights, int64_t{first + within % height} * T::kTokens};
}

template <class T>
GK_DEVICE void multiply_tile(const Params& p, Corner corner, int split) {
  constexpr int kStageBytes = T::kStage.bytes, kAhead = T::kStages - 1;
  static_assert(T::kTokens * kSumsPitch<T> <= T::kStages * kStageBytes);
  const uint32_t ring = ptx::dynamic_shared();
  const int first = split * p.stages_per_split;
  const int count = smaller(p.stages - first, p.stages_per_split);
  WarpTile<T> warp;
#pragma unroll 1
  for (int step = -kAhead; step < count; ++step) {
    if (step >= 0) {
      ptx::wait_for_copies_but<kAhead - 1>();
      __syncthreads();  // this stage has landed, and no warp still reads the one before it
    }
    const int next = step + kAhead;
    if (next < count)
      copy_stage<T>(p, corner, first + next, ring + uint32_t(next) % T::kStages * kStageBytes);
    ptx::commit_copies();
    if (step >= 0) warp.multiply_stage(p, ring + uint32_t(step) % T::kStages * kStageBytes);
  }
  __syncthreads();
  warp.store_sums(ring, kSumsPitch<T>);
  __syncthreads();
  finish_tile<T>(p, corner, split, ring);
}

template <class T>
__global__ void __launch_bounds__(T::kThreads, T::kBlocks)
    sparse_product(const __grid_constant__ Params p) {
  ptx::wait_for_predecessor();
  ptx::admit_successor();
  const uint32_t tiles = p.weight_tiles * p.token_tiles;
#pragma unroll 1
  for (uint32_t job = blockIdx.x; job < tiles * p.splits; job += gridDim.x) {
    multiply_tile<T>(p, corner_of<T>(p, job % tiles), job / tiles);
    __syncthreads();  // the next copies land on the sums
  }
}

template <bool kFew, DType kType, bool kScalesInLoop>
void launch(const Params& params, uint32_t blocks, Call& call) {
  using T = Traits<kFew, kType, kScalesInLoop>;
  launch_kernel(sparse_product<T>, {blocks, T::kThreads, T::kStages * T::kStage.bytes}, params,
                call);
}

}  // namespace

template <bool kFew>
void multiply_tiles(const Params& params, uint32_t blocks, Call& call) {
  using enum DType;
  const DType a = params.product.a.values.type, b = params.product.b.values.type;
  const bool in_loop = params.scales_in_loop;
  const auto chosen = a == bf16                ? launch<kFew, bf16, false>
                      : a == f16               ? launch<kFew, f16, false>
                      : a == e5m2 || b == e5m2 ? launch<kFew, e5m2, true>
                      : a == e4m3 && in_loop   ? launch<kFew, e4m3, true>
                      : a == e4m3              ? launch<kFew, e4m3, false>
                      : in_loop                ? launch<kFew, i8, true>
                                               : launch<kFew, i8, false>;
  chosen(params, blocks, call);
}

template void multiply_tiles<true>(const Params&, uint32_t, Call&);
template void multiply_tiles<false>(const Params&, uint32_t, Call&);

}  // namespace gk::cuda::sparse
