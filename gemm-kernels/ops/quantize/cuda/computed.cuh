// Chunks that are computed from others. Like fetched ones, they are zero outside the matrix.
#pragma once

#include "device/chunk.cuh"

namespace gk::cuda {

// How many elements of the chunk `down` rows from `at` exist.
template <bool kWhole>
GK_DEVICE int elements_at(const Matrix& matrix, Place at, int down = 0) {
  if (down >= rows_from(matrix, at)) return 0;
  return kWhole ? kChunk : smaller<int64_t>(matrix.cols - at.col, kChunk);
}

// Calls `compute` unless the chunk has no elements.
template <bool kWhole, class Compute>
GK_DEVICE Chunk computed_chunk(int elements, Compute compute) {
  if (elements == 0) return {};
  Chunk chunk = compute();
#pragma unroll
  for (int i = 1; i < kChunk; ++i) {
    if (!kWhole && i >= elements) chunk.values[i] = 0.0f;
  }
  return chunk;
}

template <class Combine>
GK_DEVICE Chunk combined(const Chunk& first, const Chunk& second, Combine combine) {
  Chunk chunk;
#pragma unroll
  for (int i = 0; i < kChunk; ++i) chunk.values[i] = combine(first.values[i], second.values[i]);
  return chunk;
}

}  // namespace gk::cuda
