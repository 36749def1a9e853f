// Asks L2 for the scales and zero points of a tile's packed weights, ahead of the warps that load
// them. L2 is coherent, so this is safe even if the predecessor is still writing them.
#pragma once

#include "ops/gemm/hopper/params.h"
#include "ptx/cache.cuh"
#include "ptx/integer.cuh"

namespace gk::hopper {

// The blocks of terms along one axis.
struct TermRange {
  uint32_t first, count, step_bytes;

  GK_DEVICE TermRange(int begin, int last, int shift, uint32_t bytes)
      : first(begin >> shift), count((last >> shift) - first + 1), step_bytes(bytes) {}
};

GK_DEVICE void prefetch_terms(const char* data, TermRange across, TermRange along, int lane) {
  constexpr uint32_t kFetchBytes = 64;
  if (along.step_bytes > kFetchBytes) return;
  data = ptx::step_from(data, along.first, along.step_bytes);
  const uint32_t last_byte = (along.count - 1) * along.step_bytes;
#pragma unroll 1
  for (uint32_t byte = 0; byte < last_byte + kFetchBytes; byte += kFetchBytes) {
#pragma unroll 1
    for (uint32_t i = lane; i < across.count; i += 32) {
      ptx::prefetch_to_l2(ptx::step_from(data, across.first + i, across.step_bytes) +
                          smaller(byte, last_byte));
    }
  }
}

template <class T>
GK_DEVICE void prefetch_tile_terms(const Params& params, const Tile& tile, int lane) {
  const decoding::Params& p = params.decoding;
  const RowGate& gate = params.row_gate;
  const bool are_apart = gate.step == 1;
#pragma unroll 1
  for (int i = 0; i < (are_apart ? 4 : 2); ++i) {
    const cuda::ScaleRows& all = i % 2 ? p.zero_points : p.scales;
    const int first = are_apart ? gate.row_of(tile.col / 2, i / 2) : tile.col;
    if (!all.data || first > p.last_row) continue;
    const TermRange rows(first, smaller(first + (T::kWeights >> are_apart) - 1, p.last_row),
                         all.row_shift, all.row_bytes);
    const TermRange cols(tile.k_begin * T::kStageCols,
                         smaller(tile.k_end * T::kStageCols - 1, p.last_col), all.col_shift,
                         all.col_bytes);
    const bool by_rows = all.col_bytes != 0 && all.col_bytes < all.row_bytes;
    prefetch_terms(all.data + tile.group * all.batch_bytes, by_rows ? rows : cols,
                   by_rows ? cols : rows, lane);
  }
}

}  // namespace gk::hopper
