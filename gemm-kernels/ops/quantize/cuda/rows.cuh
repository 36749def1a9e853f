// One-pass quantisers for blocks within a row, from any source of chunks.
#pragma once

#include "device/runtime.h"
#include "ops/quantize/cuda/target.cuh"
#include "ptx/grid.cuh"

namespace gk::cuda {

inline constexpr int kRowBlockWarps = 8;
inline constexpr int kMaxRowThreads = 1024;

// Blocks of 32, 64 or 128 columns. A warp takes 256 columns of `kChunks` rows.
template <class Source, int kChunks>
__global__ void __launch_bounds__(kRowBlockWarps * 32)
    quantize_row_blocks(const QuantizeParams<Source> p) {
  ptx::admit_successor();
  const Place at =
      p.tiling.place(blockIdx.x, threadIdx.x / 32 * kChunks, threadIdx.x % 32 * kChunk);
  const int shift = p.target.out.scales.col_shift;
  const ChunkWriter<Source::kWhole> writer(p.target.out.values, at);
  const int scales_to_write = (threadIdx.x * kChunk & ((1 << shift) - 1)) == 0 ? writer.rows() : 0;
  float* scales = p.target.scale_of_block(at.batch, at.row, at.col >> shift);
  ptx::wait_for_predecessor();

  typename Source::Fetched fetched[kChunks];
#pragma unroll
  for (int i = 0; i < kChunks; ++i) fetched[i] = p.source.fetch(at, i);
#pragma unroll
  for (int i = 0; i < kChunks; ++i) {
    const Chunk chunk = p.source.unpack(fetched[i]);
    const float scale = p.target.scale(max_over_columns(chunk.amax_bits(), shift));
    if (i < scales_to_write) scales[i * p.target.out.scales.row_stride] = scale;
    writer.template store_as<1>(chunk.times(1.0f / scale), i);
  }
}

// A block per row. Each thread keeps `kChunks` chunks, and reads any further ones twice.
template <class Source, int kChunks>
__global__ void __launch_bounds__(kMaxRowThreads)
    quantize_whole_rows(const QuantizeParams<Source> p) {
  ptx::admit_successor();
  const Place at = p.tiling.place(blockIdx.x, 0, threadIdx.x * kChunk);
  const Matrix& out = p.target.out.values;
  const int step = blockDim.x * kChunk;
  const auto place = [&](int i) { return Place{at.batch, at.row, at.col + i * step}; };
  ptx::wait_for_predecessor();

  typename Source::Fetched fetched[kChunks];
#pragma unroll
  for (int i = 0; i < kChunks; ++i) fetched[i] = p.source.fetch(place(i));
  uint32_t amax = amax_to_row_end(p.source, place(kChunks), out.cols);
  Chunk chunks[kChunks];
#pragma unroll
  for (int i = 0; i < kChunks; ++i) {
    chunks[i] = p.source.unpack(fetched[i]);
    amax = larger(amax, chunks[i].amax_bits());
  }

  const float scale = p.target.scale(block_max(amax)), inverse = 1.0f / scale;
  if (threadIdx.x == 0) *p.target.scale_of_block(at.batch, at.row, 0) = scale;
#pragma unroll
  for (int i = 0; i < kChunks; ++i) {
    // Many chunks take fewer registers as they were fetched.
    const Chunk chunk = kChunks > 2 ? p.source.unpack(fetched[i]) : chunks[i];
    ChunkWriter<Source::kWhole>(out, place(i)).template store_as<1>(chunk.times(inverse));
  }
#pragma unroll 1
  for (Place rest = place(kChunks); rest.col < out.cols; rest.col += step) {
    const Chunk chunk = p.source.unpack(p.source.fetch(rest));
    ChunkWriter<Source::kWhole>(out, rest).template store_as<1>(chunk.times(inverse));
  }
}

// A thread takes one chunk as long as all the threads that need to can run at once.
inline bool wants_several_chunks(const Matrix& x, bool block_per_row) {
  constexpr int64_t kSmall = 1 << 20;
  return x.batches * x.rows * x.cols > kSmall ||
         (block_per_row && x.cols > kMaxRowThreads * kChunk);
}

// For blocks of one row and at least 32 columns. One chunk per thread has the lowest latency, and
// four the highest bandwidth.
template <int kChunks, class Source>
void quantize_rows(const Source& source, const QuantizeTarget& target, const Call& call) {
  const Matrix& out = target.out.values;
  const size_t shared_bytes = kChunks == 1 && Source::kWhole ? kRoomForSuccessor : 0;
  if (target.out.scales.col_shift == kWholeAxis) {
    const int64_t warps = ceil_div<int64_t>(out.cols, 32 * kChunk * kChunks);
    const unsigned threads = smaller<int64_t>(warps * 32, kMaxRowThreads);
    const Tiling tiling(out.batches, out.rows, 1, 1, 1);
    launch_kernel(quantize_whole_rows<Source, kChunks>, {tiling.blocks(), threads, shared_bytes},
                  QuantizeParams<Source>{source, target, tiling}, call);
  } else {
    const Tiling tiling(out, kRowBlockWarps * kChunks, 32 * kChunk);
    launch_kernel(quantize_row_blocks<Source, kChunks>,
                  {tiling.blocks(), kRowBlockWarps * 32, shared_bytes},
                  QuantizeParams<Source>{source, target, tiling}, call);
  }
}

}  // namespace gk::cuda
