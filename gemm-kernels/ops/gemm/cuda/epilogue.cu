#include "core/formats.h"
#include "device/runtime.h"
#include "ops/gemm/cuda/epilogue.cuh"
#include "ops/gemm/cuda/epilogue.h"
#include "ops/gemm/integers.h"
#include "ptx/grid.cuh"

namespace gk::cuda {
namespace {

// A thread takes one column of a tile.
constexpr int kTileRows = 8;
constexpr int kTileCols = 256;

struct EpilogueParams {
  GemmProblem problem;
  Matrix sums;
  OutputTiles tiles;
};

GK_DEVICE double load_exactly(const Matrix& matrix, Place at) {
  if (matrix.type != DType::i32) return load_or_zero(matrix, at);
  return static_cast<const int32_t*>(matrix.data)[matrix.offset(at.batch, at.row, at.col)];
}

GK_DEVICE double sum_of_parts(const EpilogueParams& p, Place at) {
  double sum = 0.0;
#pragma unroll 1
  for (; p.sums.present() && at.batch < p.sums.batches; at.batch += p.problem.out.batches)
    sum += load_exactly(p.sums, at);
  return sum;
}

GK_DEVICE float scale_of(const Scales& scales, int64_t batch, int64_t row) {
  return scales.present() ? load_factor(scales.data, scales.type, scales.offset(batch, row, 0))
                          : 1.0f;
}

GK_DEVICE float scaled_sum(const EpilogueParams& p, const OutputTile& tile, Place at) {
  if (p.sums.type != DType::i32) return load_or_zero(p.sums, at);
  return float(sum_of_parts(p, at)) * scale_of(p.problem.a.scales, at.batch, at.row) *
         scale_of(p.problem.b.scales, tile.group, at.col);
}

GK_DEVICE void finish_int32_column(const EpilogueParams& p, const OutputTile& tile, Place at) {
  const GemmProblem& problem = p.problem;
  const double bias = load_exactly(problem.bias, {tile.group, 0, at.col});
#pragma unroll 1
  for (; at.row < tile.end_row; ++at.row) {
    static_cast<int32_t*>(problem.out.data)[problem.out.offset(at.batch, at.row, at.col)] =
        finish_int32(problem, sum_of_parts(p, at), bias, load_exactly(problem.c, at));
  }
}

__global__ void __launch_bounds__(kTileCols) finish_tiles(const EpilogueParams p) {
  ptx::wait_for_predecessor();
  const OutputTile tile = p.tiles.of_block(p.problem);
  Place at = {tile.first.batch, tile.first.row, tile.first.col + threadIdx.x};
  if (at.row == tile.end_row || at.col >= p.problem.out.cols) return;
  if (p.problem.out.type == DType::i32) return finish_int32_column(p, tile, at);
  const float bias = load_or_zero(p.problem.bias, {tile.group, 0, at.col});
#pragma unroll 1
  for (; at.row < tile.end_row; ++at.row) {
    finish_element(p.problem, at, scaled_sum(p, tile, at), bias);
  }
}

}  // namespace

OutputTiles::OutputTiles(const GemmProblem& problem, int tile_rows, int tile_cols, Call& call)
    : table_{nullptr, 0, tile_rows, 1} {
  if (!has_row_groups(problem.groups)) {
    if (problem.out.batches > 0) tiling_ = Tiling(problem.out, tile_rows, tile_cols);
    return;
  }
  const int64_t rows = problem.out.rows, groups = problem.groups.indices.cols;
  const int64_t capacity = problem.groups.kind == Groups::Kind::masked
                               ? groups * ceil_div<int64_t>(rows, tile_rows)
                               : rows / tile_rows + smaller(groups, rows);
  if (larger(capacity, rows) > kMaxBlocks) {
    throw Error(Fault::unsupported,
                "a grouped product on CUDA takes up to 2e9 rows; split the call");
  }
  table_.bands = static_cast<Band*>(call.take(capacity * sizeof(Band)));
  table_.capacity = static_cast<int32_t>(capacity);
  lay_out_groups(problem.groups, problem.out, table_, call);
  if (groups > 0) tiling_ = Tiling(1, capacity, problem.out.cols, 1, tile_cols);
}

void apply_epilogue(const GemmProblem& problem, const Matrix& sums, Call& call) {
  const OutputTiles tiles(problem, kTileRows, kTileCols, call);
  if (tiles.blocks() == 0) return;
  launch_kernel(finish_tiles, {tiles.blocks(), kTileCols}, EpilogueParams{problem, sums, tiles},
                call);
}

}  // namespace gk::cuda
