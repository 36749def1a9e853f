// Takes a tile's sums from registers to the output. Plain 16-bit results are converted where they
// are; all others go through shared memory as rows.
#pragma once

#include "ops/gemm/hopper/decoded_epilogue.cuh"
#include "ops/gemm/hopper/fragment_epilogue.cuh"
#include "ops/gemm/hopper/gated_epilogue.cuh"
#include "ops/gemm/hopper/relay.cuh"
#include "ops/gemm/hopper/split_k.cuh"
#include "ops/gemm/hopper/swapped_epilogue.cuh"

namespace gk::hopper {

// Pass p stages the upper or lower 8 rows of part p / 2.
template <class T>
GK_DEVICE StagedRows stage_sums(const Sums<T>& sums, Slots<T>& slots, const Tile& tile, Seat seat,
                                int pass) {
  constexpr int kRowBytes = T::kSlotBytes / 8;
  const uint32_t slot = slots.acquire();
  const uint32_t address = slot + seat.lane / 4 * kRowBytes + 8 * (seat.lane % 4);
  const Unaligned<T> copy(seat.lane);
#pragma unroll
  for (int p = 0; p < 2 * T::kParts; ++p) {
    if (p != pass) continue;
#pragma unroll
    for (int j = 0; j < T::kWidth / 8; ++j) {
      const int i = 4 * j + 2 * (p % 2);
      ptx::shared_at<float2>(address + 32 * j) = {copy(sums[p / 2][i]), copy(sums[p / 2][i + 1])};
    }
  }
  __syncwarp();
  const int before = 16 * seat.warp + 8 * (pass % 2);
  return {slot,       kRowBytes,         smaller(tile.rows - before, 8),
          tile.group, tile.row + before, tile.col + pass / 2 * T::kWidth};
}

// Each pass stages up to 16 tokens of one part, by the warp's 16 weights.
template <class T>
GK_DEVICE StagedRows stage_swapped_sums(const Sums<T>& sums, Slots<T>& slots, const Tile& tile,
                                        Seat seat, int pass) {
  constexpr int kRowBytes = T::kSlotBytes / 16, kPasses = ceil_div(T::kWidth, 16);
  const uint32_t slot = slots.acquire();
  const uint32_t address = slot + seat.lane % 4 * 2 * kRowBytes + seat.lane / 4 * 4;
#pragma unroll
  for (int p = 0; p < T::kParts * kPasses; ++p) {
    if (p != pass) continue;
#pragma unroll
    for (int i = 0; i < smaller(8, T::kSums); ++i) {
      ptx::shared_at<float>(address + (i / 4 * 8 + i % 2) * kRowBytes + i / 2 % 2 * 32) =
          sums[p / kPasses][p % kPasses * 8 + i];
    }
  }
  __syncwarp();
  const int before = pass % kPasses * 16;
  return {slot,
          kRowBytes,
          smaller(tile.rows - before, 16),
          tile.group,
          tile.row + before,
          tile.col + pass / kPasses * 64 * T::kWarpgroups + 16 * seat.warp};
}

// The copy engine takes subnormal terms and results for zero. Beside a sum of 2^-100 or more, such
// a term is rounded away in any case, and no such result is possible.
template <class T>
GK_DEVICE bool can_add_exactly(const Sums<T>& sums) {
  float least[4] = {1.0f, 1.0f, 1.0f, 1.0f};
#pragma unroll
  for (int i = 0; i < T::kParts * T::kSums; ++i)
    least[i % 4] = fminf(least[i % 4], fabsf(sums[i / T::kSums][i % T::kSums]));
  return __all_sync(~0u, fminf(fminf(least[0], least[1]), fminf(least[2], least[3])) >= 0x1p-100f);
}

template <class T>
GK_DEVICE void finish_as_rows(const Params& params, const Sums<T>& sums, Slots<T>& slots,
                              const Tile& tile, Seat seat) {
  if constexpr (T::kSwapped) {
#pragma unroll 1
    for (int pass = 0; pass < T::kParts * ceil_div(T::kWidth, 16); ++pass) {
      finish_rows<16, 1>(params.epilogue, stage_swapped_sums<T>(sums, slots, tile, seat, pass),
                         seat.lane);
    }
  } else {
    constexpr int kBatch =
        T::kBlocksPerSm * T::kWarpgroups > 2 || T::kWidth <= 64 || T::kIntegers ? 2 : 4;
    bool are_final = params.epilogue.sums_are_final;
    if (are_final && params.epilogue.adds_to_out) are_final = can_add_exactly<T>(sums);
#pragma unroll 1
    for (int pass = 0; pass < 2 * T::kParts; ++pass) {
      const StagedRows rows = stage_sums<T>(sums, slots, tile, seat, pass);
      if (!are_final) {
        finish_rows<T::kWidth, kBatch, T::kIntegers>(params.epilogue, rows, seat.lane);
      } else {
        if (rows.count > 0 && rows.first_col < params.epilogue.out.cols) {
          store_slot<T>(params, rows, owns_box(params, rows.count == 8), seat.lane,
                        params.epilogue.adds_to_out);
        }
        ptx::commit_stores();
      }
    }
  }
}

// One warp's epilogue, for all its tiles.
template <class T>
struct Epilogue {
  const Params& params;
  const Seat seat;
  const bool split = T::kCanSplit && params.schedule.splits > 1;
  const SplitOwner<T> owner;
  Slots<T> slots;

  GK_DEVICE Epilogue(const Params& launch, Seat own_seat)
      : params(launch),
        seat(own_seat),
        owner(launch, own_seat),
        slots{owner.area, launch.shared.slots} {}

  // Returns what `finish` needs of the work that can be done before the main loop.
  GK_DEVICE auto begin(const Tile& tile) const {
    if constexpr (T::kDecodes) {
      const int shift = params.row_gate.present();
      if (params.epilogue.has_column_terms && seat.lane <= shift) {
        prefetch_column_terms(params.epilogue, tile.group, (tile.col + 16 * seat.warp) >> shift,
                              seat.lane);
      }
      return nullptr;
    } else if constexpr (T::kSwapped && !T::kGated) {
      return SwappedStore<T>(params.epilogue, tile, seat);
    } else {
      if (params.epilogue.has_column_terms && seat.warp == 0 && 8 * seat.lane < T::kColumns) {
        prefetch_column_terms(params.epilogue, tile.group, tile.col + 8 * seat.lane);
      }
      const Matrix& addend = params.epilogue.c;
      const int row = 16 * seat.warp + seat.lane / 2;
      if (!T::kGated && addend.present() && row < tile.rows)
        prefetch_addend(addend, tile.group, tile.row + row, tile.col, T::kColumns, seat.lane);
      return nullptr;
    }
  }

  // For packed weights, `begun` is the tile's last stage.
  template <class Begun>
  GK_DEVICE void finish(Sums<T>& sums, const Tile& tile, const Begun& begun) {
    if constexpr (T::kSwapped && T::kGated) {
      finish_gated_tile<T>(params, sums, tile, seat);
    } else {
      if (params.shared.staging_overlays_stages()) {
        split ? ptx::sync_cluster() : ptx::sync_some<32 * T::kWarps>();
      }
      if constexpr (T::kRelays) {
        if (!relay_sums<T>(params, sums, tile, seat, owner.area)) return;
      } else if (split && !owner.gather(sums, tile, seat)) {
        return;
      }
      if (!T::kGated && !params.epilogue.from_fragments) {
        finish_as_rows<T>(params, sums, slots, tile, {seat.warp, ptx::lane_index()});
      } else if constexpr (T::kDecodes) {
        finish_decoded_tile<T>(params, sums[0], tile, seat.anew(), begun);
      } else if constexpr (T::kSwapped) {
        begun.write(sums);
      } else {
        finish_fragments<T>(params, sums, slots, tile, seat);
      }
    }
  }
};

}  // namespace gk::hopper
