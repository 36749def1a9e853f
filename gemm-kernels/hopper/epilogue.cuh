// Takes a tile's sums from registers to the output, by one of three ways: straight from the
// fragments, through rows in this block's shared memory, or through the cluster's when K is split.
#pragma once

#include "hopper/fragment_epilogue.cuh"
#include "hopper/ring.cuh"

namespace gk::hopper {

template <class T>
GK_DEVICE void sync_math_warps() {
  ptx::sync_named<32 * T::kWarps>(1);
}

// Calls `visit(token, byte, part, i)` for each token that the thread holds sums of: `byte` is where
// sum i of `part` belongs in that token's row. Swapped, the token's other sum is i + 2, 32 bytes
// on.
template <class T, class Visit>
GK_DEVICE void for_each_swapped_token(Seat seat, Visit&& visit) {
#pragma unroll
  for (int j = 0; j < T::kWidth / 4; ++j) {
    visit(8 * (j / 2) + 2 * (seat.lane % 4) + j % 2, 4 * (16 * seat.warp + seat.lane / 4),
          4 * (j / 2) + j % 2);
  }
}

// Each rank of the cluster owns some of the tile's rows, and gets every rank's share of them.
template <class T>
GK_DEVICE StagedRows exchange_sums(const Params& params, const Sums<T>& sums, const Ring<T>& ring,
                                   const Tile& tile, Seat seat) {
  const int rank = ptx::cluster_rank(), owned = params.epilogue.owned_rows;
  const uint32_t buffer = ring.base + params.shared.staging;
  const int share_bytes = owned * T::kSumRowBytes;
  const int count = larger(smaller(tile.rows - rank * owned, owned), 0);
  if (seat.warp == 0 && seat.lane == 0) {
    ptx::arrive_expecting(ring.sums_arrived(), params.schedule.splits * count * T::kWeights * 4);
  }
  if (params.shared.staging_overlays_stages()) ptx::sync_cluster();

  const auto send_row = [&](int token, int byte, auto send) {
    if (token >= tile.rows) return;
    const int owner = token * params.epilogue.owner_factor >> 16;
    const uint32_t local =
        buffer + rank * share_bytes + (token - owner * owned) * T::kSumRowBytes + byte;
    send(ptx::address_in(owner, local), ptx::address_in(owner, ring.sums_arrived()));
  };
  if constexpr (T::kSwapped) {
    for_each_swapped_token<T>(seat, [&](int token, int byte, int i) {
      send_row(token, byte, [&](uint32_t row, uint32_t barrier) {
#pragma unroll
        for (int part = 0; part < T::kParts; ++part) {
          ptx::send(row + 256 * T::kWarpgroups * part, barrier, sums[part][i]);
          ptx::send(row + 256 * T::kWarpgroups * part + 32, barrier, sums[part][i + 2]);
        }
      });
    });
  } else {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      send_row(16 * seat.warp + seat.lane / 4 + 8 * half, 8 * (seat.lane % 4),
               [&](uint32_t row, uint32_t barrier) {
#pragma unroll
                 for (int j = 0; j < T::kWidth / 8; ++j) {
                   ptx::send(row + 32 * j, barrier, sums[0][4 * j + 2 * half],
                             sums[0][4 * j + 2 * half + 1]);
                 }
               });
    }
  }
  ptx::wait(ring.sums_arrived(), 0);
  __syncwarp();
  return rows_of_warp<T::kWarps>(
      {buffer, T::kSumRowBytes, count, tile.group, tile.row + rank * owned, tile.col,
       params.schedule.splits, share_bytes},
      seat.warp);
}

template <class T>
GK_DEVICE StagedRows transpose_sums(const Params& params, const Sums<T>& sums, const Ring<T>& ring,
                                    const Tile& tile, Seat seat) {
  const uint32_t buffer = ring.base + params.shared.staging;
  if (params.epilogue.bulk_rows) ptx::wait_for_store_reads();
  sync_math_warps<T>();
  for_each_swapped_token<T>(seat, [&](int token, int byte, int i) {
    if (token >= tile.rows) return;
    const uint32_t row = buffer + token * T::kSumRowBytes + byte;
#pragma unroll
    for (int part = 0; part < T::kParts; ++part) {
      ptx::shared_at<float>(row + 256 * T::kWarpgroups * part) = sums[part][i];
      ptx::shared_at<float>(row + 256 * T::kWarpgroups * part + 32) = sums[part][i + 2];
    }
  });
  sync_math_warps<T>();
  return rows_of_warp<T::kWarps>(
      {buffer, T::kSumRowBytes, larger(tile.rows, 0), tile.group, tile.row, tile.col}, seat.warp);
}

// Pass p stages the upper or lower 8 rows of part p / 2.
template <class T>
GK_DEVICE StagedRows stage_sums(const Sums<T>& sums, Slots<T>& slots, const Tile& tile, Seat seat,
                                int pass) {
  constexpr int kRowBytes = T::kSlotBytes / 8;
  const uint32_t slot = slots.acquire();
  const uint32_t address = slot + seat.lane / 4 * kRowBytes + 8 * (seat.lane % 4);
#pragma unroll
  for (int p = 0; p < 2 * T::kParts; ++p) {
    if (p != pass) continue;
#pragma unroll
    for (int j = 0; j < T::kWidth / 8; ++j) {
      const int i = 4 * j + 2 * (p % 2);
      ptx::shared_at<float2>(address + 32 * j) = {sums[p / 2][i], sums[p / 2][i + 1]};
    }
  }
  __syncwarp();
  const int before = 16 * seat.warp + 8 * (pass % 2);
  return {slot,       kRowBytes,         smaller(tile.rows - before, 8),
          tile.group, tile.row + before, tile.col + pass / 2 * T::kWidth};
}

template <class T>
GK_DEVICE void finish_tile(const Params& params, Sums<T>& sums, const Ring<T>& ring,
                           Slots<T>& slots, const Tile& tile, Seat seat) {
  const bool split = T::kCanSplit && params.schedule.splits > 1;
  if constexpr (T::kSwapped) {
    constexpr int kBatch = T::kTokens <= 16 ? 1 : 2;
    const StagedRows rows = split ? exchange_sums<T>(params, sums, ring, tile, seat)
                                  : transpose_sums<T>(params, sums, ring, tile, seat);
    if constexpr (T::kGated) {
      finish_gated_rows<kBatch>(params.epilogue, rows, seat.lane);
    } else {
      finish_rows<T::kColumns, kBatch>(params.epilogue, rows, seat.lane);
    }
  } else {
    if (!split && params.shared.staging_overlays_stages()) sync_math_warps<T>();
    if (T::kGated || params.epilogue.from_fragments)
      return finish_fragments<T>(params, sums, slots, tile, seat);
    constexpr int kBatch = T::kBlocksPerSm * T::kWarpgroups > 2 ? 2 : 4;
#pragma unroll 1
    for (int pass = 0; pass < (split ? 1 : 2 * T::kParts); ++pass) {
      const StagedRows rows = split ? exchange_sums<T>(params, sums, ring, tile, seat)
                                    : stage_sums<T>(sums, slots, tile, seat, pass);
      finish_rows<T::kWidth, kBatch>(params.epilogue, rows, seat.lane);
    }
  }
}

}  // namespace gk::hopper
