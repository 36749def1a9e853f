#include "core/activation.h"
#include "cuda/convert.cuh"
#include "cuda/epilogue.h"
#include "cuda/groups.h"
#include "cuda/runtime.h"
#include "cuda/tiling.cuh"
#include "ptx/grid.cuh"

namespace gk::cuda {
namespace {

// A thread takes one column of a tile.
constexpr int kTileRows = 8;
constexpr int kTileCols = 256;

struct EpilogueParams {
  GemmProblem problem;
  Matrix sums;
  TileTable table;
  Tiling tiling;  // with groups, a row of it stands for an entry of the table
};

GK_DEVICE float load_or_zero(const Matrix& matrix, Place at) {
  if (!matrix.present()) return 0.0f;
  return load_float(matrix.data, matrix.type, matrix.offset(at.batch, at.row, at.col));
}

__global__ void __launch_bounds__(kTileCols) finish_tiles(const EpilogueParams p) {
  const GemmProblem& problem = p.problem;
  const Matrix& out = problem.out;
  Place at = p.tiling.place(blockIdx.x, 0, threadIdx.x);
  ptx::wait_for_predecessor();
  if (at.col >= out.cols) return;

  int64_t group = 0, end_row = smaller(at.row + kTileRows, out.rows);
  if (problem.groups.kind != Groups::Kind::none) {
    const Band band = p.table.bands[at.row];
    if (band.rows == 0) return;
    group = band.group;
    at = {problem.groups.kind == Groups::Kind::masked ? group : 0, band.first_row, at.col};
    end_row = at.row + band.rows;
  }
  const float bias = load_or_zero(problem.bias, {group, 0, at.col});
#pragma unroll 1
  for (; at.row < end_row; ++at.row) {
    float value = fmaf(problem.alpha, load_or_zero(p.sums, at), bias);
    if (problem.c.present()) value = fmaf(problem.beta, load_or_zero(problem.c, at), value);
    store_float(out.data, out.type, out.offset(at.batch, at.row, at.col),
                activate(problem.activation, value));
  }
}

TileTable take_table(const GemmProblem& problem, Call& call) {
  const int64_t rows = problem.out.rows, groups = problem.groups.indices.cols;
  const int64_t capacity = problem.groups.kind == Groups::Kind::masked
                               ? groups * ceil_div<int64_t>(rows, kTileRows)
                               : rows / kTileRows + smaller(groups, rows);
  if (larger(capacity, rows) > kMaxBlocks) {
    throw Error(Fault::unsupported,
                "a grouped product on CUDA takes up to 2e9 rows; split the call");
  }
  return {static_cast<Band*>(call.take(capacity * sizeof(Band))), static_cast<int32_t>(capacity),
          kTileRows, 1};
}

}  // namespace

void apply_epilogue(const GemmProblem& problem, const Matrix& sums, Call& call) {
  EpilogueParams params = {problem, sums, {}, {}};
  if (problem.groups.kind == Groups::Kind::none) {
    params.tiling = Tiling(problem.out, kTileRows, kTileCols);
  } else {
    params.table = take_table(problem, call);
    lay_out_groups(problem.groups, problem.out, params.table, call);
    if (problem.groups.indices.cols == 0) return;
    params.tiling = Tiling(1, params.table.capacity, problem.out.cols, 1, kTileCols);
  }
  launch_kernel(finish_tiles, {params.tiling.blocks(), kTileCols}, params, call);
}

}  // namespace gk::cuda
