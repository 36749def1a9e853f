#include "core/formats.h"
#include "cuda/copy.h"
#include "cuda/layout.h"
#include "cuda/runtime.h"
#include "cuda/tiling.cuh"
#include "portable/reorder.h"
#include "ptx/grid.cuh"

namespace gk::portable {
namespace {

constexpr int kThreads = 256;

struct ReorderParams {
  Schedule schedule;
  Matrix from, to, order;
  cuda::Tiling tiling;  // a row of it stands for a row tile of the product
};

// Each group has an order of its own, so this follows the product's tiles. A thread takes a column.
__global__ void __launch_bounds__(kThreads) reorder_columns(const ReorderParams p) {
  ptx::wait_for_predecessor();
  ptx::admit_successor();
  const cuda::Place at = p.tiling.place(blockIdx.x, 0, threadIdx.x);
  Tile tile;
  if (at.col >= p.from.cols || !p.schedule.find(at.row, 0, tile)) return;
  const auto* from = static_cast<const uint16_t*>(p.from.data);
  auto* to = static_cast<uint16_t*>(p.to.data);
  const int64_t stored = stored_column(p.order, tile.group, at.col);
#pragma unroll 4
  for (int row = tile.row; row < tile.row + tile.rows; ++row)
    to[p.to.offset(tile.group, row, stored)] = from[p.from.offset(tile.group, row, at.col)];
}

}  // namespace

Matrix in_stored_order(const cuda::Product& product, Call& call) {
  const Matrix &a = product.problem.a.values, &order = product.problem.b_packing.order;
  const Matrix copy = cuda::take_matrix(a.type, a.batches, a.rows, a.cols, call);
  Schedule row_tiles = product.schedule;
  row_tiles.items /= row_tiles.col_items;
  row_tiles.col_items = 1;
  row_tiles.prepare_divisors();
  const cuda::Tiling tiling(1, row_tiles.items, a.cols, 1, kThreads);
  cuda::launch_kernel(reorder_columns, {tiling.blocks(), kThreads},
                      ReorderParams{row_tiles, cuda::shared_by_groups(a, a.batches == 1),
                                    cuda::shared_by_groups(copy, a.batches == 1),
                                    cuda::shared_by_groups(order, order.batches == 1), tiling},
                      call);
  return copy;
}

}  // namespace gk::portable
