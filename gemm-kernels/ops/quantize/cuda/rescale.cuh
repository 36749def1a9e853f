// Applies scales that are already known: to dequantise, to quantise, or with none only to convert.
#pragma once

#include "device/chunk.cuh"
#include "device/runtime.h"
#include "ptx/grid.cuh"

namespace gk::cuda {

inline constexpr int kRescaleWarps = 8;

enum class Rescale { multiply, multiply_by_inverse };

template <class Source>
struct RescaleParams {
  Source source;
  Scales scales;
  Matrix out;
  Tiling tiling;
  Rescale how;

  GK_DEVICE float scale(Place at) const {
    if (!scales.present() || at.row >= out.rows || at.col >= out.cols) return 1.0f;
    return load_factor(scales.data, scales.type, scales.offset(at.batch, at.row, at.col));
  }
  GK_DEVICE float factor(float scale) const {
    return how == Rescale::multiply ? scale : 1.0f / scale;
  }
};

// A warp takes 256 columns of `kChunks` rows.
template <class Source, int kChunks>
__global__ void __launch_bounds__(kRescaleWarps * 32,
                                  Source::kWhole ? blocks_after_hopper(kChunks == 1 ? 4 : 0) : 1)
    rescale_rows(const RescaleParams<Source> p) {
  ptx::admit_successor();
  const Place at =
      p.tiling.place(blockIdx.x, threadIdx.x / 32 * kChunks, threadIdx.x % 32 * kChunk);
  ptx::wait_for_predecessor();
  const ChunkWriter<Source::kWhole> writer(p.out, at);

  typename Source::Fetched fetched[kChunks];
  float scales[kChunks];
#pragma unroll
  for (int i = 0; i < kChunks; ++i) fetched[i] = p.source.fetch(at, i);
#pragma unroll
  for (int i = 0; i < kChunks; ++i) scales[i] = p.scale({at.batch, at.row + i, at.col});
#pragma unroll
  for (int i = 0; i < kChunks; ++i) {
    if (i >= writer.rows()) return;
    Chunk chunk = p.source.unpack(fetched[i]);
    if (p.how == Rescale::multiply_by_inverse) {  // infinity becomes NaN, or it would saturate
#pragma unroll
      for (float& value : chunk.values) value = fmaf(value, 0.0f, value);
    }
    if (Source::kWhole || p.scales.col_shift > 0) {
      chunk = chunk.times(p.factor(scales[i]));
    } else {
#pragma unroll
      for (int j = 0; j < kChunk; ++j) {
        chunk.values[j] *= p.factor(p.scale({at.batch, at.row + i, at.col + j}));
      }
    }
    writer.store(chunk, i);
  }
}

// A scale per column needs a source that is not `kWhole`.
template <int kChunks, class Source>
void rescale(const Source& source, Rescale how, const Scales& scales, const Matrix& out,
             const Call& call) {
  const Tiling tiling(out, kRescaleWarps * kChunks, 32 * kChunk);
  const size_t shared_bytes = kChunks == 1 && Source::kWhole ? kRoomForSuccessor : 0;
  launch_kernel(rescale_rows<Source, kChunks>, {tiling.blocks(), kRescaleWarps * 32, shared_bytes},
                RescaleParams<Source>{source, scales, out, tiling, how}, call);
}

}  // namespace gk::cuda
