// The transposing cast. A block reads a tile of 128 x 128 once, and quantises its rows and columns.
#include "device/groups.cuh"
#include "ops/quantize/cuda/tiles.cuh"
#include "ops/quantize/problem.h"

namespace gk::cuda {
namespace {

static_assert(kTileSide == TransposeProblem::kBlock);

template <class Source>
struct TransposeParams {
  Source source;
  QuantizeTarget out, transposed;
  Matrix offsets, block_ends;
  Tiling tiling;  // of x with its padding
  bool aligned;   // the rows of `transposed` take whole chunks
};

// The rows of x in one block of `transposed`. The rows after the last offset are one more group.
GK_DEVICE RowSpan rows_of_block(const Matrix& offsets, const Matrix& block_ends, int rows,
                                int block) {
  __shared__ RowSpan found;
  if (threadIdx.x == 0) found = {0, 0};  // the scans' barriers order this
  BlockScan<kTileThreads, Max> ends;
  BlockScan<kTileThreads, Sum> blocks;
#pragma unroll 1
  for (int first_group = 0; first_group <= offsets.cols; first_group += kTileThreads) {
    const int group = first_group + threadIdx.x;
    const int end = group == offsets.cols ? rows : clamped_index(offsets, group, rows);
    const int first = ends.before(end), count = ceil_div(larger(end - first, 0), kTileSide);
    const int first_block = blocks.before(count);
    if (first_block <= block && block < first_block + count) {
      const int row = first + (block - first_block) * kTileSide;
      found = {row, smaller(end - row, kTileSide)};
    }
    if (blockIdx.x == 0 && group < offsets.cols) {
      static_cast<int32_t*>(block_ends.data)[block_ends.offset(0, 0, group)] = first_block + count;
    }
    if (blockIdx.x > 0 && blocks.total > block) break;
  }
  __syncthreads();
  return found;
}

// Writes the scale of each column of the tile at `corner`, and gives the inverses of this thread's.
GK_DEVICE Chunk scale_columns(const uint32_t (&amax)[kChunk], const QuantizeTarget& target,
                              Place corner) {
  __shared__ alignas(16) uint32_t maxima[kTileLanes][kTileSide];
  __shared__ PackedChunk<4> inverses[kTileLanes];
  const int down = threadIdx.x / kTileLanes, across = threadIdx.x % kTileLanes;
#pragma unroll
  for (int j = 0; j < kChunk; ++j) maxima[down][across * kChunk + j] = amax[j];
  __syncthreads();

  // Two threads have each column, so that all of them can take part in `block_max`.
  const int col = threadIdx.x % kTileSide, shift = target.out.scales.row_shift;
  uint32_t column_amax = 0;
#pragma unroll
  for (int i = 0; i < kTileLanes; ++i) column_amax = larger(column_amax, maxima[i][col]);
  if (shift > 0) column_amax = block_max(column_amax);
  if (threadIdx.x < kTileSide) {
    const float scale = target.scale(column_amax);
    inverses[col / kChunk].words[col % kChunk] = __float_as_uint(1.0f / scale);
    if (corner.col + col < target.out.values.rows && (shift == 0 || col == 0)) {
      *target.scale_of_block(corner.batch, (corner.col + col) >> shift, corner.row >> kTileShift) =
          scale;
    }
  }
  __syncthreads();
  return inverses[across].unpack(DType::f32);
}

GK_DEVICE PackedChunk<1> column_of(const PackedChunk<1> (&rows)[kChunk], int col) {
  // Two neighbouring columns share the first step, which interleaves two rows.
  const auto pairs = [&](int row) {
    return __byte_perm(rows[row].words[col / 4], rows[row + 1].words[col / 4],
                       col & 2 ? 0x7362 : 0x5140);
  };
  const uint32_t half = col & 1 ? 0x7632 : 0x5410;
  return {{__byte_perm(pairs(0), pairs(2), half), __byte_perm(pairs(4), pairs(6), half)}};
}

// Each thread has eight rows of eight columns, which it turns in registers. Shared memory then
// gathers the pieces of a column, so that half a warp stores its 128 bytes together.
template <class Source>
__global__ void __launch_bounds__(kTileThreads,
                                  sizeof(typename Source::Fetched) == 16 ? blocks_that_fit(3) : 1)
    quantize_rows_and_columns(const TransposeParams<Source> p) {
  __shared__ PackedChunk<1> pieces[kTileSide][kTileLanes];
  ptx::admit_successor();
  const int down = threadIdx.x / kTileLanes, across = threadIdx.x % kTileLanes;
  const Place corner = p.tiling.place(blockIdx.x, 0, 0);
  Place at = {corner.batch, corner.row + down * kChunk, corner.col + across * kChunk};
  Source source = p.source;
  ptx::wait_for_predecessor();
  if (p.offsets.present()) {
    const RowSpan span =
        rows_of_block(p.offsets, p.block_ends, source.matrix.rows, corner.row >> kTileShift);
    at.row = span.first + down * kChunk;
    source.matrix.rows = span.first + span.rows;
  }

  typename Source::Fetched fetched[kChunk];
#pragma unroll
  for (int i = 0; i < kChunk; ++i) fetched[i] = source.fetch(at, i);

  Matrix out = p.out.out.values;
  out.rows = source.matrix.rows;
  const ChunkWriter<Source::kWhole> writer(out, at);
  float* scales = p.out.scale_of_block(at.batch, at.row, corner.col >> kTileShift);
  uint32_t amax[kChunk] = {};
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    const Chunk chunk = source.unpack(fetched[i]);
#pragma unroll
    for (int j = 0; j < kChunk; ++j) amax[j] = larger(amax[j], magnitude_bits(chunk.values[j]));
    if (!out.present()) continue;
    const float scale = p.out.scale(max_over_columns(chunk.amax_bits(), kTileShift));
    if (across == 0 && i < writer.rows()) scales[i * p.out.out.scales.row_stride] = scale;
    writer.template store_as<1>(chunk.times(1.0f / scale), i);
  }
  const Chunk inverses = scale_columns(amax, p.transposed, corner);

  const Matrix& target = p.transposed.out.values;
  const int real_rows = rows_from(source.matrix, at);
  PackedChunk<1> rows[kChunk];
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    if constexpr (sizeof fetched[i] == 16) {
      // Unpacking again takes half the registers of keeping the floats, as the compiler would.
      for (uint32_t& word : fetched[i].words) asm volatile("" : "+r"(word));
    }
    Chunk chunk = source.unpack(fetched[i]);
#pragma unroll
    for (int j = 0; j < kChunk; ++j) chunk.values[j] *= inverses.values[j];
    rows[i] = PackedChunk<1>::pack(target.type, chunk);
    if (i >= real_rows) rows[i] = {};  // padding is zero under a scale of NaN too
  }
#pragma unroll
  for (int j = 0; j < kChunk; ++j) {
    pieces[across * kChunk + j][down ^ across] = column_of(rows, j);  // in a bank of its own
  }
  __syncthreads();

  const Place to = {corner.batch, corner.col + down * kChunk, corner.row + across * kChunk};
  const int count = rows_from(target, to);
  if (p.aligned) {
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      if (i < count) *PackedChunk<1>::at(target, to, i) = pieces[down * kChunk + i][down ^ across];
    }
    return;
  }
#pragma unroll 1
  for (int byte = 0; byte < count * kChunk; ++byte) {
    const int i = byte / kChunk, j = byte % kChunk;
    static_cast<uint8_t*>(target.data)[target.offset(to.batch, to.row + i, to.col + j)] =
        pieces[down * kChunk + i][down ^ across].words[j / 4] >> j % 4 * 8;
  }
}

}  // namespace

void quantize_transposed(const TransposeProblem& problem, Call& call) {
  const Matrix &out = problem.out.values, &transposed = problem.transposed.values;
  // An x with no columns still has `block_ends` to write.
  const Tiling tiling(transposed.batches, transposed.cols, larger<int64_t>(transposed.rows, 1),
                      kTileSide, kTileSide);
  with_source(problem.x, !out.present() || has_whole_chunks(out), [&](auto source) {
    using Source = decltype(source);
    launch_kernel(quantize_rows_and_columns<Source>, {tiling.blocks(), kTileThreads},
                  TransposeParams<Source>{source,
                                          {problem.out},
                                          {problem.transposed},
                                          problem.offsets,
                                          problem.block_ends,
                                          tiling,
                                          has_whole_chunks(transposed)},
                  call);
  });
}

}  // namespace gk::cuda
