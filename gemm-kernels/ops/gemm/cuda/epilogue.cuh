// For kernels that finish a product an element at a time: a block's tile, and the epilogue.
#pragma once

#include "core/activation.h"
#include "device/convert.cuh"
#include "device/tiling.cuh"
#include "ops/gemm/cuda/groups.h"

namespace gk::cuda {

// It starts at `first` in `out`, and may have no rows.
struct OutputTile {
  Place first;
  int64_t end_row, group;
};

// Gives each block one tile of a product's `out`, within one group.
class OutputTiles {
 public:
  // Where groups share out the rows, this launches the kernel that lays them out.
  OutputTiles(const GemmProblem& problem, int tile_rows, int tile_cols, Call& call);

  uint32_t blocks() const { return tiling_.blocks(); }

  // Reads the table, so the block must have waited for its predecessor.
  GK_DEVICE OutputTile of_block(const GemmProblem& problem) const {
    const Place at = tiling_.place(blockIdx.x, 0, 0);
    if (!has_row_groups(problem.groups)) {
      return {at, smaller(at.row + table_.tile_rows, problem.out.rows), at.batch};
    }
    const Band band = table_.bands[at.row];
    const int64_t batch = problem.groups.kind == Groups::Kind::masked ? band.group : 0;
    return {{batch, band.first_row, at.col}, band.first_row + band.rows, band.group};
  }

 private:
  TileTable table_;
  Tiling tiling_;  // with row groups, a row of it stands for an entry of the table
};

GK_DEVICE float load_or_zero(const Matrix& matrix, Place at) {
  if (!matrix.present()) return 0.0f;
  return load_float<true>(matrix.data, matrix.type, matrix.offset(at.batch, at.row, at.col));
}

GK_DEVICE void finish_element(const GemmProblem& problem, Place at, float sum, float bias) {
  const Matrix& out = problem.out;
  float value = fmaf(problem.alpha, sum, bias);
  if (problem.c.present()) value = fmaf(problem.beta, load_or_zero(problem.c, at), value);
  store_float<true>(out.data, out.type, out.offset(at.batch, at.row, at.col),
                    activate(problem.activation, value));
}

}  // namespace gk::cuda
