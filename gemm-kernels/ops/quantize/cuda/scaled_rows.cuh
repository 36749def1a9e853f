// Divides each row by a scale that a rule makes of its largest magnitude, and stores both.
#pragma once

#include "device/runtime.h"
#include "ops/quantize/cuda/rows.cuh"
#include "ptx/grid.cuh"

namespace gk::cuda {

template <class Source, class Rule>
struct ScaledRowsParams {
  Source source;
  Rule rule;
  Operand out;
  Tiling tiling;
};

// A block per row, which it reads twice.
template <class Source, class Rule>
__global__ void __launch_bounds__(kMaxRowThreads)
    scale_each_row(const ScaledRowsParams<Source, Rule> p) {
  ptx::admit_successor();
  Place at = p.tiling.place(blockIdx.x, 0, threadIdx.x * kChunk);
  const auto& [values, scales] = p.out;
  ptx::wait_for_predecessor();

  const float scale = p.rule(block_max(amax_to_row_end(p.source, at, values.cols)));
  const float inverse = 1.0f / scale;
  if (threadIdx.x == 0) static_cast<float*>(scales.data)[at.row * scales.row_stride] = scale;
#pragma unroll 1
  for (; at.col < values.cols; at.col += blockDim.x * kChunk) {
    const Chunk chunk = p.source.unpack(p.source.fetch(at));
    ChunkWriter<Source::kWhole>(values, at).store(chunk.times(inverse));
  }
}

// `out` is one matrix that is not empty, with an fp32 scale for each row.
template <class Source, class Rule>
void scale_rows(const Source& source, const Rule& rule, const Operand& out, const Call& call) {
  const int64_t warps = ceil_div<int64_t>(out.values.cols, 32 * kChunk);
  const unsigned threads = smaller<int64_t>(warps * 32, kMaxRowThreads);
  const Tiling tiling(1, out.values.rows, 1, 1, 1);
  launch_kernel(scale_each_row<Source, Rule>, {tiling.blocks(), threads},
                ScaledRowsParams<Source, Rule>{source, rule, out, tiling}, call);
}

}  // namespace gk::cuda
