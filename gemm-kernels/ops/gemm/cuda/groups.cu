#include "device/convert.cuh"
#include "device/groups.cuh"
#include "device/layout.h"
#include "device/runtime.h"
#include "device/tiling.cuh"
#include "ops/gemm/cuda/groups.h"
#include "ptx/grid.cuh"

namespace gk::cuda {
namespace {

constexpr int kWarps = kTableThreads / 32;

struct GroupParams {
  Groups groups;
  Matrix out;
  TileTable table;
  int64_t vectors_per_row;  // of 16 bytes; the rest of a row is zeroed by the element
};

GK_DEVICE void zero_row(const GroupParams& p, int64_t batch, int64_t row) {
  const int bytes = size_of(p.out.type), lane = threadIdx.x % 32;
  char* first = static_cast<char*>(p.out.data) + p.out.offset(batch, row, 0) * bytes;
  for (int64_t i = lane; i < p.vectors_per_row; i += 32) reinterpret_cast<uint4*>(first)[i] = {};
  for (int64_t col = p.vectors_per_row * (16 / bytes) + lane; col < p.out.cols; col += 32) {
    store_float<true>(first, p.out.type, col * p.out.col_stride, 0.0f);
  }
}

// Each warp of the blocks after the first takes a row at a time.
GK_DEVICE void zero_unused_rows(const GroupParams& p) {
  const Matrix& indices = p.groups.indices;
  const int64_t warp = (blockIdx.x - 1) * kWarps + threadIdx.x / 32;
  const int64_t warps = (gridDim.x - 1) * kWarps, rows = p.out.rows;
  if (p.groups.kind == Groups::Kind::masked) {
    for (int64_t i = warp; i < p.out.batches * rows; i += warps) {
      if (i % rows >= clamped_index(indices, i / rows, rows)) zero_row(p, i / rows, i % rows);
    }
    return;
  }
  int end = 0;
  for (int64_t group = threadIdx.x; group < indices.cols; group += kTableThreads) {
    end = larger(end, clamped_index(indices, group, rows));
  }
  for (int64_t row = block_max(end) + warp; row < rows; row += warps) zero_row(p, 0, row);
}

__global__ void __launch_bounds__(kTableThreads) write_table_and_zeros(const GroupParams p) {
  ptx::admit_successor();
  ptx::wait_for_predecessor();
  if (blockIdx.x > 0) return zero_unused_rows(p);
  SpansFromEnds spans;
  write_tile_table(p.table, p.groups.indices.cols, [&](int group) {
    const int index = clamped_index(p.groups.indices, group, p.out.rows);
    return p.groups.kind == Groups::Kind::masked ? RowSpan{0, index} : spans.next(index);
  });
}

}  // namespace

void lay_out_groups(const Groups& groups, const Matrix& out, const TileTable& table,
                    const Call& call) {
  const int64_t zeroing_blocks =
      groups.zero_unused ? smaller<int64_t>(ceil_div<int64_t>(out.batches * out.rows, kWarps),
                                            device_facts(call.device).sms)
                         : 0;
  const int64_t vectors = has_aligned_rows(out, 16) ? out.cols * size_of(out.type) / 16 : 0;
  launch_kernel(write_table_and_zeros, {dim3(1 + zeroing_blocks), kTableThreads, kRoomForSuccessor},
                GroupParams{groups, out, table, vectors}, call);
}

}  // namespace gk::cuda
