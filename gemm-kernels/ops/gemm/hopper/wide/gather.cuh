// Loads tokens that lie anywhere, as an expert's do, so that nobody has to write a sorted copy.
#pragma once

#include "ops/gemm/hopper/stages.cuh"
#include "ptx/shared.cuh"

namespace gk::hopper {

// By two warps, each for 64 of the tile's rows. Eight lanes copy a row's 128 bytes.
template <class T>
GK_DEVICE void gather_tokens(const Params& params, Ring<T>& ring, const Tile& tile, int half,
                             int lane) {
  static_assert(T::kTokens == 128);
  const GatheredRows& from = params.load.gathered;
  const int rows = tile.rows - 64 * half;
  const uint32_t sources[2] = {from.source_of(tile, 64 * half + lane),
                               from.source_of(tile, 64 * half + 32 + lane)};
  const uint32_t place =
      T::kTokenOffset + (64 * half + lane / 8) * 128 + (lane % 8 ^ lane / 8) * 16;

#pragma unroll 1
  for (int k_block = tile.k_begin; k_block < tile.k_end; ++k_block, ring.advance()) {
    const int byte = 128 * k_block + lane % 8 * 16;
    const bool is_past_end = byte >= params.load.k;
    const char* column = static_cast<const char*>(from.data) + (is_past_end ? 0 : byte);
    ring.wait_until_empty();
#pragma unroll
    for (int row = 0; row < 64; row += 4) {
      if (row % 16 == 0 && row >= rows) break;
      const uint32_t source = held(sources[row / 32], row % 32 + lane / 8);
      ptx::copy_vector_or_zeros((ring.operands() + place ^ row % 8 * 16) + 128 * row,
                                column + uint64_t{source} * from.row_bytes, is_past_end);
    }
    arrive_with_copies(ring.filled());
  }
}

}  // namespace gk::hopper
