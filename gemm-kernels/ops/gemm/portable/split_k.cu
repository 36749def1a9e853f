#include "device/runtime.h"
#include "ops/gemm/portable/split_k.cuh"
#include "ops/gemm/portable/split_k.h"
#include "ptx/grid.cuh"

namespace gk::portable {
namespace {

// A thread takes four sums.
struct PartTile {
  static constexpr int kTokens = 8, kWeights = 128, kThreads = kTokens * kWeights / 4;
  static constexpr Operands kOperands = Operands::floats;
  static constexpr bool kStreamed = true, kIntegers = false;
  using Sum = float;
};

__global__ void __launch_bounds__(PartTile::kThreads) add_parts(const __grid_constant__ Params p) {
  ptx::admit_successor();
  const int first_row = blockIdx.y * PartTile::kTokens;
  const Tile tile = {0, first_row, smaller<int>(p.parts.rows - first_row, PartTile::kTokens),
                     int(blockIdx.x * PartTile::kWeights)};
  ptx::wait_for_predecessor();
  finish_tile<PartTile>(p, tile, [&](int row, int col, float (&sums)[4]) {
    float4 parts[plan::kMostPortableSplits];
#pragma unroll
    for (int i = 0; i < plan::kMostPortableSplits; ++i) {
      parts[i] = {-0.0f, -0.0f, -0.0f, -0.0f};
      if (i < p.parts.batches) parts[i] = *part_at(p, i, tile.row + row, tile.col + col);
    }
    sums[0] = sums[1] = sums[2] = sums[3] = -0.0f;
#pragma unroll
    for (const float4& part : parts)
      sums[0] += part.x, sums[1] += part.y, sums[2] += part.z, sums[3] += part.w;
  });
}

}  // namespace

void finish_parts(const Params& params, const Call& call) {
  const dim3 grid(ceil_div<int64_t>(params.parts.cols, PartTile::kWeights),
                  ceil_div<int64_t>(params.parts.rows, PartTile::kTokens));
  cuda::launch_kernel(add_parts, {grid, PartTile::kThreads}, params, call);
}

}  // namespace gk::portable
