// Quantisers for blocks that span rows.
#pragma once

#include "device/runtime.h"
#include "ops/quantize/cuda/target.cuh"
#include "ptx/grid.cuh"

namespace gk::cuda {

// A tile of 128 x 128 elements has 16 x 16 threads, each with a chunk of eight neighbouring rows.
inline constexpr int kTileShift = 7;
inline constexpr int kTileSide = 1 << kTileShift;
inline constexpr int kTileLanes = kTileSide / kChunk;
inline constexpr int kTileThreads = kTileLanes * kTileLanes;

GK_DEVICE Place place_in_tile(const Tiling& tiling) {
  return tiling.place(blockIdx.x, threadIdx.x / kTileLanes * kChunk,
                      threadIdx.x % kTileLanes * kChunk);
}

// The maximum over the threads above and below this one that share its block. Once per kernel.
GK_DEVICE uint32_t max_over_rows(uint32_t value, int row_shift) {
  __shared__ uint32_t maxima[kTileLanes][kTileLanes];
  const int down = threadIdx.x / kTileLanes, across = threadIdx.x % kTileLanes;
  maxima[down][across] = value;
  __syncthreads();
  const int count = 1 << (row_shift - kChunkShift);
#pragma unroll 4
  for (int i = 1; i < count; ++i) value = larger(value, maxima[down ^ i][across]);
  return value;
}

// One pass, for blocks of 32, 64 or 128 each way.
template <class Source>
__global__ void __launch_bounds__(kTileThreads) quantize_tiles(const QuantizeParams<Source> p) {
  ptx::admit_successor();
  const Place at = place_in_tile(p.tiling);
  const int row_shift = p.target.out.scales.row_shift, col_shift = p.target.out.scales.col_shift;
  ptx::wait_for_predecessor();

  typename Source::Fetched fetched[kChunk];
#pragma unroll
  for (int i = 0; i < kChunk; ++i) fetched[i] = p.source.fetch(at, i);
  uint32_t amax = 0;
#pragma unroll
  for (int i = 0; i < kChunk; ++i) amax = larger(amax, p.source.unpack(fetched[i]).amax_bits());

  const float scale = p.target.scale(max_over_rows(max_over_columns(amax, col_shift), row_shift));
  const int64_t row = at.row >> row_shift, col = at.col >> col_shift;
  if (p.target.holds(at) && row << row_shift == at.row && col << col_shift == at.col) {
    *p.target.scale_of_block(at.batch, row, col) = scale;
  }
  const float inverse = 1.0f / scale;
  const ChunkWriter<Source::kWhole> writer(p.target.out.values, at);
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    writer.template store_as<1>(p.source.unpack(fetched[i]).times(inverse), i);
  }
}

// Raises each scale to what this tile's part of its block needs. A scale's bits grow with the
// largest magnitude, so the order of the tiles does not matter.
template <class Source>
__global__ void __launch_bounds__(kTileThreads, blocks_that_fit(4))
    raise_scales(const QuantizeParams<Source> p) {
  __shared__ uint32_t maxima[kTileLanes][kTileSide];
  const Place at = place_in_tile(p.tiling);
  ptx::wait_for_predecessor();

  uint32_t column_amax[kChunk] = {};
#pragma unroll(Source::kWhole ? kChunk : 1)
  for (int i = 0; i < kChunk; ++i) {
    const Chunk chunk = p.source.unpack(p.source.fetch(at, i));
#pragma unroll
    for (int j = 0; j < kChunk; ++j) {
      column_amax[j] = larger(column_amax[j], magnitude_bits(chunk.values[j]));
    }
  }
#pragma unroll
  for (int j = 0; j < kChunk; ++j) {
    maxima[threadIdx.x / kTileLanes][threadIdx.x % kTileLanes * kChunk + j] = column_amax[j];
  }
  __syncthreads();

  // From here on a thread has one column, and a warp's 32 columns share a scale or have one each.
  if (threadIdx.x >= kTileSide) return;
  const Scales& scales = p.target.out.scales;
  const int count = 1 << (smaller(scales.row_shift, kTileShift) - kChunkShift);
  for (int first = 0; first < kTileLanes; first += count) {
    uint32_t amax = 0;
    for (int i = first; i < first + count; ++i) amax = larger(amax, maxima[i][threadIdx.x]);
    if (scales.col_shift > 0) amax = __reduce_max_sync(kAllLanes, amax);
    const Place part = p.tiling.place(blockIdx.x, first * kChunk, threadIdx.x);
    if (p.target.holds(part) && (scales.col_shift == 0 || threadIdx.x % 32 == 0)) {
      atomicMax(static_cast<uint32_t*>(scales.data) + scales.offset(part.batch, part.row, part.col),
                bits_of(p.target.scale(amax)));
    }
  }
}

template <class Source>
void launch_on_tiles(void (*kernel)(QuantizeParams<Source>), const Source& source,
                     const QuantizeTarget& target, const Call& call) {
  const Tiling tiling(target.out.values, kTileSide, kTileSide);
  launch_kernel(kernel, {tiling.blocks(), kTileThreads},
                QuantizeParams<Source>{source, target, tiling}, call);
}

}  // namespace gk::cuda
