#include "core/formats.h"
#include "device/convert.cuh"
#include "device/copy.h"
#include "device/layout.h"
#include "device/runtime.h"
#include "device/tiling.cuh"
#include "ops/gemm/portable/reorder.h"
#include "ptx/grid.cuh"

namespace gk::portable {
namespace {

constexpr int kThreads = 512;
constexpr int kBatch = 8;  // of a thread's loads from the order

struct ReorderParams {
  Schedule schedule;
  Matrix from, to, order;
  cuda::Tiling tiling;  // a row of it stands for a row tile of the product
};

// The sum of the row's elements whose weights are stored in column `stored`.
GK_DEVICE float sum_of_sources(const ReorderParams& p, int group, int row, int64_t stored) {
  float sum = 0.0f;
#pragma unroll 1
  for (int col = 0; col < p.from.cols; ++col) {
    if (stored_column(p.order, group, col) == stored)
      sum += cuda::load_factor(p.from.data, p.from.type, p.from.offset(group, row, col));
  }
  return sum;
}

// Each group has an order of its own, so this follows the product's tiles. A thread writes a
// column. The order may name that column any number of times, so each block searches all of it.
__global__ void __launch_bounds__(kThreads, cuda::blocks_after_hopper(2))
    reorder_columns(const ReorderParams p) {
  __shared__ int counts[kThreads], sources[kThreads];
  counts[threadIdx.x] = 0;
  ptx::wait_for_predecessor();
  ptx::admit_successor();
  const cuda::Place at = p.tiling.place(blockIdx.x, 0, threadIdx.x);
  Tile tile;
  if (!p.schedule.find(at.row, 0, tile)) return;
  __syncthreads();
  const int cols = p.from.cols, first_stored = at.col - threadIdx.x;
#pragma unroll 1
  for (int first = threadIdx.x; first < cols; first += kBatch * kThreads) {
    int places[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      places[i] = stored_column(p.order, tile.group, smaller(first + i * kThreads, cols - 1));
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const unsigned place = places[i] - first_stored;
      const int col = first + i * kThreads;
      if (col < cols && place < kThreads && atomicAdd(&counts[place], 1) == 0) sources[place] = col;
    }
  }
  __syncthreads();
  if (at.col >= cols) return;

  const int count = counts[threadIdx.x], end_row = tile.row + tile.rows;
  const auto* from = static_cast<const uint16_t*>(p.from.data);
  auto* to = static_cast<uint16_t*>(p.to.data);
  if (count == 1) {
    const int source = sources[threadIdx.x];
#pragma unroll 4
    for (int row = tile.row; row < end_row; ++row)
      to[p.to.offset(tile.group, row, at.col)] = from[p.from.offset(tile.group, row, source)];
    return;
  }
#pragma unroll 1
  for (int row = tile.row; row < end_row; ++row) {
    const float sum = count == 0 ? 0.0f : sum_of_sources(p, tile.group, row, at.col);
    to[p.to.offset(tile.group, row, at.col)] = cuda::pack_16bit(p.to.type, sum, 0.0f);
  }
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
