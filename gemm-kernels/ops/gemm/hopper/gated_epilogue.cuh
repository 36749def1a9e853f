// The gated epilogue of the swapped orientation. A token's scale depends on the sums of all warps,
// so they meet as rows in shared memory: with K split, in the block that owns the row.
#pragma once

#include "ops/gemm/hopper/row_epilogue.cuh"
#include "ops/gemm/hopper/stages.cuh"

namespace gk::hopper {

// Deals `all` rows out to kWarps warps.
template <int kWarps>
GK_DEVICE StagedRows rows_of_warp(StagedRows all, int warp) {
  const int each = ceil_div(all.count, kWarps), before = each * warp;
  all.address += before * all.row_bytes;
  all.first_row += before;
  all.count = smaller(each, all.count - before);
  return all;
}

// A row holds 128 gate sums, then 128 up sums: one block of the quantised output.
template <int kBatch>
GK_DEVICE void finish_gated_rows(const EpilogueParams& params, const StagedRows& rows, int lane) {
  const int out_col = rows.first_col + 4 * lane;
  ColumnTerms terms[8];
  if (params.has_column_terms) {
#pragma unroll
    for (int i = 0; i < 8; ++i) terms[i] = column_terms(params, i / 4, rows.group, out_col + i % 4);
  }
#pragma unroll 1
  for (int first = 0; first < rows.count; first += kBatch) {
    float values[kBatch][4], up[kBatch][4];
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      rows.four(smaller(first + b, rows.count - 1), 4 * lane, values[b]);
      rows.four(smaller(first + b, rows.count - 1), 128 + 4 * lane, up[b]);
    }
    with_gating(params, [&](auto gate) {
#pragma unroll
      for (int i = 0; i < 4 * kBatch; ++i) {
        float& value = values[i / 4][i % 4];
        value = gate(terms[i % 4].apply(value), terms[4 + i % 4].apply(up[i / 4][i % 4]));
      }
    });
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      const int row = rows.first_row + first + b;
      const bool in_use = first + b < rows.count && out_col < params.out.cols;
      if (is_fp8(params.out.type)) {
        uint32_t amax = 0;
        for (const float value : values[b]) amax = larger(amax, magnitude_bits(value));
        const float scale = scale_for(__reduce_max_sync(~0u, in_use ? amax : 0), params.out.type);
        const float inverse = 1.0f / scale;
        for (float& value : values[b]) value *= inverse;
        if (in_use && lane == 0) store_out_scale(params, rows.group, row, out_col, scale);
      }
      if (in_use)
        cuda::store_four(element_of(params.out, rows.group, row, out_col), params.out.type,
                         values[b]);
    }
  }
}

// Calls `put(token, byte, sum)` for the thread's sums, with their places in the tokens' rows.
template <class T, class Put>
GK_DEVICE void for_each_gated_sum(const Sums<T>& sums, const Tile& tile, Seat seat, Put&& put) {
#pragma unroll
  for (int j = 0; j < T::kWidth / 4; ++j) {
    const int token = j / 2 * 8 + seat.lane % 4 * 2 + j % 2;
    if (token >= tile.rows) continue;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int col = i / 2 * 128 + 16 * seat.warp + seat.lane / 4 + i % 2 * 8;
      put(token, 4 * col, sums[i / 2][j / 2 * 4 + j % 2 + i % 2 * 2]);
    }
  }
}

template <class T>
GK_DEVICE void finish_gated_tile(const Params& params, const Sums<T>& sums, const Tile& tile,
                                 Seat seat) {
  static_assert(T::kWarpgroups == 2 && T::kParts == 2);
  const Stages<T> stages(params.shared);
  const uint32_t buffer = stages.operands + params.shared.staging;
  StagedRows rows{buffer, T::kGatedRowBytes, larger(tile.rows, 0), tile.group, tile.row, tile.col};
  if (params.schedule.splits == 1) {
    ptx::sync_some<32 * T::kWarps>();
    for_each_gated_sum<T>(sums, tile, seat, [&](int token, int byte, float sum) {
      ptx::shared_at<float>(buffer + token * T::kGatedRowBytes + byte) = sum;
    });
    ptx::sync_some<32 * T::kWarps>();
  } else {
    const int rank = ptx::cluster_rank(), owned = params.epilogue.owned_rows;
    const uint32_t barrier = stages.sums_arrived(0);
    rows.count = larger(smaller(tile.rows - rank * owned, owned), 0);
    rows.first_row += rank * owned;
    rows.shares = params.schedule.splits;
    rows.share_bytes = owned * T::kGatedRowBytes;
    if (seat.warp == 0 && seat.lane == 0)
      ptx::arrive_expecting(barrier, rows.shares * rows.count * T::kWeights * 4);
    if (params.shared.staging_overlays_stages()) ptx::sync_cluster();
    for_each_gated_sum<T>(sums, tile, seat, [&](int token, int byte, float sum) {
      const int owner = token * params.epilogue.owner_factor >> 16;
      const uint32_t row =
          buffer + rank * rows.share_bytes + (token - owner * owned) * T::kGatedRowBytes;
      ptx::send(ptx::address_in(owner, row + byte), ptx::address_in(owner, barrier), sum);
    });
    ptx::wait(barrier, 0);
    __syncwarp();
  }
  finish_gated_rows<T::kTokens <= 16 ? 1 : 2>(params.epilogue,
                                              rows_of_warp<T::kWarps>(rows, seat.warp), seat.lane);
}

}  // namespace gk::hopper
