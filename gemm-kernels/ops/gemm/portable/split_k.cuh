// With K split between blocks, each writes its part of the sums to memory. A second kernel adds the
// parts in order, so the result never varies, and finishes them.
#pragma once

#include "ops/gemm/portable/epilogue.cuh"

namespace gk::portable {

GK_DEVICE float4* part_at(const Params& p, int part, int row, int col) {
  return reinterpret_cast<float4*>(static_cast<float*>(p.parts.data) +
                                   p.parts.offset(part, row, col));
}

// Takes the sums of the block's part of K from shared memory.
template <class T>
GK_DEVICE void finish_part(const Params& p, const Tile& tile, uint32_t staged) {
  if (T::kIntegers || !p.parts.present()) return finish_tile<T>(p, tile, StagedSums<T>{staged, 1});
  constexpr int kRowThreads = T::kWeights / 4;
  const uint32_t thread = ptx::thread_index();
  const int own_col = thread % kRowThreads * 4;
  if (tile.col + own_col >= p.parts.cols) return;
#pragma unroll 4
  for (int row = thread / kRowThreads; row < tile.rows; row += T::kThreads / kRowThreads) {
    *part_at(p, blockIdx.y, tile.row + row, tile.col + own_col) =
        ptx::shared_at<float4>(staged + row * T::kStagedRowBytes + 4 * own_col);
  }
}

}  // namespace gk::portable
