// Reads and quantises each token once, and writes it to the position of each of its slots.
#include <algorithm>

#include "device/runtime.h"
#include "ops/moe/cuda/counted_order.cuh"
#include "ops/moe/cuda/direct_order.cuh"
#include "ops/quantize/cuda/target.cuh"
#include "ptx/grid.cuh"

namespace gk::cuda {
namespace {

// The first blocks write a table each. The others take a chunk per thread of one token.
struct ScatterJob {
  QuantizeTarget target;
  int32_t* positions;
  Tiling tiling;
  uint32_t table_count;
  TileTable tables[kMaxMoeTables];
};

template <class Source, class Order>
struct ScatterParams {
  Source source;
  Order order;
  ScatterJob job;
};

template <int kBytes>
GK_DEVICE void write_copies(const Matrix& rows, int64_t col, const Chunk& chunk,
                            const int* positions, int top_k) {
  const auto packed = PackedChunk<kBytes>::pack(rows.type, chunk);
#pragma unroll 4
  for (int choice = 0; choice < top_k; ++choice) {
    const int position = positions[choice];
    if (position != kNowhere) *PackedChunk<kBytes>::at(rows, {0, 0, col}, position) = packed;
  }
}

// The threads that share a scale share out its copies.
GK_DEVICE void write_scale_copies(const QuantizeTarget& target, int64_t col, float scale,
                                  const int* positions, int top_k) {
  const int shift = target.out.scales.col_shift;
  const int64_t block = col >> shift, first_col = block << shift;
  if (first_col >= target.out.values.cols) return;
  const int sharers = shift == kWholeAxis ? kTableThreads : 1 << (shift - kChunkShift);
#pragma unroll 1
  for (int64_t choice = (col - first_col) / kChunk; choice < top_k; choice += sharers) {
    if (positions[choice] != kNowhere) *target.scale_of_block(0, positions[choice], block) = scale;
  }
}

// With a scale for each element, every value is a block of its own.
GK_DEVICE void write_single_copies(const QuantizeTarget& target, int64_t col, Chunk chunk,
                                   const int* positions, int top_k) {
  const Matrix& rows = target.out.values;
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    const float scale = target.scale(magnitude_bits(chunk.values[i]));
    chunk.values[i] *= 1.0f / scale;
#pragma unroll 1
    for (int choice = 0; choice < top_k && col + i < rows.cols; ++choice) {
      const int position = positions[choice];
      if (position != kNowhere) *target.scale_of_block(0, position, col + i) = scale;
    }
  }
  if (col < rows.cols) write_copies<1>(rows, col, chunk, positions, top_k);
}

template <class Source, class Order>
__global__ void __launch_bounds__(kTableThreads)
    scatter_tokens(const __grid_constant__ ScatterParams<Source, Order> p) {
  __shared__ int positions[kMaxMoeTopK];
  ptx::admit_successor();
  const ScatterJob& job = p.job;
  if (blockIdx.x < job.table_count) return p.order.write_table(job.tables[blockIdx.x]);
  const Place at = job.tiling.place(blockIdx.x - job.table_count, 0, threadIdx.x * kChunk);
  const Matrix& rows = job.target.out.values;
  const int top_k = p.order.slots.top_k, first_slot = at.row * top_k;
  ptx::wait_for_predecessor();

  const typename Source::Fetched fetched = p.source.fetch(at);
  p.order.find_positions(first_slot, positions);
  __syncthreads();
  const Chunk chunk = p.source.unpack(fetched);
  const int shift = job.target.out.scales.col_shift;
  if (!Source::kWhole && shift == 0) {
    write_single_copies(job.target, at.col, chunk, positions, top_k);
  } else if (is_quantized(rows.type)) {
    const float scale = job.target.scale(
        shift == kWholeAxis
            ? block_max(amax_to_row_end(p.source, {0, at.row, threadIdx.x * kChunk}, rows.cols))
            : max_over_columns(chunk.amax_bits(), shift));
    if (at.col < rows.cols)
      write_copies<1>(rows, at.col, chunk.times(1.0f / scale), positions, top_k);
    write_scale_copies(job.target, at.col, scale, positions, top_k);
  } else if (at.col < rows.cols) {
    write_copies<2>(rows, at.col, chunk, positions, top_k);
  }
  if (at.col >= kTableThreads * kChunk) return;
#pragma unroll 1
  for (int choice = threadIdx.x; choice < top_k; choice += kTableThreads) {
    job.positions[first_slot + choice] = positions[choice];
  }
}

template <class Order>
void scatter(const Matrix& x, const Order& order, const ScatterJob& job, const Call& call) {
  const LaunchShape shape = {job.table_count + job.tiling.blocks(), kTableThreads,
                             order.shared_bytes()};
  with_source(x, job.target.out.scales.col_shift > 0, [&]<class Source>(const Source& source) {
    launch_kernel(scatter_tokens<Source, Order>, shape,
                  ScatterParams<Source, Order>{source, order, job}, call);
  });
}

}  // namespace

SortedSlots sort_and_scatter(const MoeProblem& problem, const Operand& rows,
                             std::span<const TileTable> tables, Call& call) {
  const Slots slots(problem);
  ScatterJob job = {.target = {rows},
                    .positions = static_cast<int32_t*>(call.take(slots.count * sizeof(int32_t))),
                    .tiling = Tiling(problem.x, 1, kTableThreads * kChunk),
                    .table_count = static_cast<uint32_t>(tables.size()),
                    .tables = {}};
  std::copy(tables.begin(), tables.end(), job.tables);

  if (const DirectOrder order = {slots}; !tables.empty() && order.pays_for(job.tiling.blocks())) {
    scatter(problem.x, order, job, call);
    return {job.positions, nullptr};
  }
  const CountedOrder order = count_slots(slots, call);
  scatter(problem.x, order, job, call);
  return {job.positions, order.ends};
}

}  // namespace gk::cuda
