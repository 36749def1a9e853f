// Tiles of both operands are widened to fp32, scales included. One thread sums each element of the
// result, in the order of K, so its bits do not depend on where it lies.
#include "device/groups.cuh"
#include "device/runtime.h"
#include "ops/gemm/cuda/epilogue.cuh"
#include "ops/gemm/cuda/scalar_gemm.h"
#include "ops/gemm/integers.h"
#include "ptx/grid.cuh"

namespace gk::cuda {
namespace {

// A tile is square and as deep as it is wide. A lane takes a column, and a warp a run of rows.
constexpr int kSide = 32;
constexpr int kWarpRows = 4;
constexpr int kThreads = kSide / kWarpRows * 32;
constexpr int64_t kGroupBlock = Groups::kBlockAlongK;  // the unit of indices along K

using SharedTile = float[kSide][kSide + 1];  // the padding spreads a column over the banks

struct Params {
  GemmProblem problem;
  OutputTiles tiles;
};

struct Depths {
  int64_t first, end;
};

GK_DEVICE int lane() { return threadIdx.x % 32; }
GK_DEVICE int warp_row() { return threadIdx.x / 32 * kWarpRows; }

GK_DEVICE Depths depths_of(const GemmProblem& problem, int64_t group) {
  const int64_t depth = problem.a.values.cols;
  if (problem.groups.kind != Groups::Kind::along_k) return {0, depth};
  const auto end_of = [&](int64_t index) {
    const int64_t blocks = ceil_div(depth, kGroupBlock);
    return smaller(clamped_index(problem.groups.indices, index, blocks) * kGroupBlock, depth);
  };
  return {group == 0 ? 0 : end_of(group - 1), end_of(group)};
}

GK_DEVICE float scaled_value(const Operand& operand, Place at) {
  const Scales& scales = operand.scales;
  const float value = load_or_zero(operand.values, at);
  if (!scales.present()) return value;
  return value * load_factor(scales.data, scales.type, scales.offset(at.batch, at.row, at.col));
}

// What lies past `end_row` or `end_col` is zero.
GK_DEVICE void widen(const Operand& operand, Place first, int64_t end_row, int64_t end_col,
                     SharedTile& tile) {
#pragma unroll 1
  for (int row = warp_row(); row < warp_row() + kWarpRows; ++row) {
    const Place at = {first.batch, first.row + row, first.col + lane()};
    tile[row][lane()] = at.row < end_row && at.col < end_col ? scaled_value(operand, at) : 0.0f;
  }
}

__global__ void __launch_bounds__(kThreads) multiply_tiles(const Params p) {
  __shared__ SharedTile a, b;
  const GemmProblem& problem = p.problem;
  ptx::wait_for_predecessor();
  const auto [first, end_row, group] = p.tiles.of_block(problem);
  if (first.row == end_row) return;

  const bool along_k = problem.groups.kind == Groups::Kind::along_k;
  const Depths depths = depths_of(problem, group);
  float sums[kWarpRows] = {};
  for (int64_t depth = depths.first; depth < depths.end; depth += kSide) {
    widen(problem.a, {along_k ? 0 : first.batch, first.row, depth}, end_row, depths.end, a);
    widen(problem.b, {along_k ? 0 : group, first.col, depth}, problem.out.cols, depths.end, b);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kWarpRows; ++i) {
      float part = 0.0f;  // summed apart, so that the rounding error grows slowly with K
#pragma unroll
      for (int k = 0; k < kSide; ++k) part = fmaf(a[warp_row() + i][k], b[lane()][k], part);
      sums[i] += part;
    }
    __syncthreads();
  }

  const int64_t col = first.col + lane();
  if (col >= problem.out.cols) return;
  const float bias = load_or_zero(problem.bias, {group, 0, col});
#pragma unroll
  for (int i = 0; i < kWarpRows; ++i) {
    const Place at = {first.batch, first.row + warp_row() + i, col};
    if (at.row < end_row) finish_element(problem, at, sums[i], bias);
  }
}

}  // namespace

void scalar_gemm(const GemmProblem& problem, Call& call) {
  const OutputTiles tiles(problem, kSide, kSide, call);
  launch_kernel(multiply_tiles, {tiles.blocks(), kThreads}, Params{problem, tiles}, call);
  for (std::string* lines : {call.report, call.candidates}) {
    if (lines) lines->append("scalar\n");
  }
}

}  // namespace gk::cuda
