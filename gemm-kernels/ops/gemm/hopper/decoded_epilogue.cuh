// The fast epilogue for packed weights. A large tile's last stage is lent to its 16-bit results,
// and a spare warp hands them to the copy engine while the next tile begins. Other results go
// straight from registers to memory.
#pragma once

#include "ops/gemm/hopper/column_terms.cuh"
#include "ops/gemm/hopper/stages.cuh"
#include "ptx/mma.cuh"
#include "ptx/shared.cuh"

namespace gk::hopper {

// Results lie in the lent stage in boxes of 16 tokens by 64 columns, with the 128-byte swizzle.
template <class T>
struct LentStage {
  static constexpr int kBoxBytes = 16 * 128, kAcross = T::kWeights / 64;
  static constexpr int kMostBoxes = smaller(T::kTokens / 16, T::kStageBytes / kAcross / kBoxBytes);
  static constexpr int kThreads = 32 * (T::kWarps + 1), kFree = 2, kWritten = 3;

  int boxes;  // along the tokens. A partial one would run into the next group

  GK_DEVICE LentStage(const Params& params, const Tile& tile)
      : boxes(T::kLendsStage && params.epilogue.has_out_map ? smaller(tile.rows / 16, kMostBoxes)
                                                            : 0) {}

  // The spare warp's part. `stage` is the first of the tile's stages, and becomes the next tile's.
  GK_DEVICE void store(const Params& params, const Tile& tile, int& stage, int lane) const {
    const int last = (stage + tile.k_end - tile.k_begin - 1) % params.shared.stages;
    stage = last + 1;
    if (boxes == 0) return;
    const Stages<T> memory(params.shared);
    const int shift = params.row_gate.present(), across = lane / kMostBoxes,
              box = lane % kMostBoxes;
    const int col = (tile.col >> shift) + 64 * across;
    ptx::sync_some<kThreads, kFree>();
    ptx::sync_some<kThreads, kWritten>();
    if (across < kAcross >> shift && box < boxes && col < params.epilogue.out.cols) {
      ptx::store_box(params.out_map, memory.operands + last * T::kStageBytes + lane * kBoxBytes, 0,
                     tile.row + 16 * box, params.epilogue.out.batches > 1 ? tile.group : 0, col);
    }
    ptx::commit_stores();
    ptx::wait_for_store_reads();
    __syncwarp();
    // In place of each warp that multiplies, for this block and any partner.
    const int blocks = params.schedule.pairing == Pairing::none ? 1 : 2;
    const uint32_t emptied = memory.barriers + memory.kStageBarrierBytes * last + 8;
    if (lane < blocks * T::kWarps)
      ptx::arrive_in_cluster(ptx::address_in(lane / T::kWarps, emptied));
  }
};

// `kGates` leaves a warp 8 columns of results, in the place of its first 8 weights' sums.
template <class T, DType kType, bool kGates>
struct DecodedStore {
  const EpilogueParams& params;
  const Tile& tile;
  const Seat seat;
  const int warp_col = (kGates ? 8 : 16) * seat.warp;
  const int first_col = (kGates ? tile.col / 2 : tile.col) + warp_col;
  // This thread's first pair of results in memory.
  const int row = kGates ? seat.lane / 4 : seat.lane / 8 * 2;
  const int col = first_col + seat.lane % (kGates ? 4 : 8) * 2;
  const int rows = col < params.out.cols ? tile.rows - row : 0;

  // Packing a token's two weights together, then transposing, gives eight neighbouring lanes that
  // token's 16 results: one whole sector. Piece `j` has every other of eight tokens.
  GK_DEVICE static int token_of(int j) { return j / 2 * 8 + j % 2; }
  GK_DEVICE static int sum_of(int j) { return j / 2 * 4 + j % 2; }

  GK_DEVICE void add_c(float (&sums)[T::kSums]) const {
    const Matrix& c = params.c;
    const char* first = element_of(c, tile.group, tile.row + row, col);
#pragma unroll
    for (int batch = 0; batch < T::kWidth / 4; batch += 8) {
      uint32_t pairs[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int token = token_of(batch + i);
        pairs[i] = ptx::load_or_zero<uint32_t>(first + 2 * token * c.row_stride, token < rows);
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const uint32_t pair = ptx::transpose_fragment(pairs[i]);
        float* own = &sums[sum_of(batch + i)];
        own[0] = __fmaf_rn(params.beta, cuda::factor_of(kType, pair & 0xffff), own[0]);
        own[2] = __fmaf_rn(params.beta, cuda::factor_of(kType, pair >> 16), own[2]);
      }
    }
  }

  GK_DEVICE void stage(const float (&sums)[T::kSums], uint32_t memory, int boxes) const {
    using Lent = LentStage<T>;
    const int piece = warp_col / 8 + (kGates ? 0 : seat.lane / 16);
    const uint32_t first = memory + piece / 8 * Lent::kMostBoxes * Lent::kBoxBytes +
                           seat.lane % 16 * 128 + 16 * (piece % 8 ^ seat.lane % 8);
    ptx::sync_some<Lent::kThreads, Lent::kFree>();
#pragma unroll
    for (int box = 0; box < Lent::kMostBoxes; ++box) {
      const auto pair = [&](int i) {
        return cuda::pack_16bit(kType, sums[8 * box + i], sums[8 * box + i + 1]);
      };
      const uint32_t address = first + box * Lent::kBoxBytes;
      if (box >= boxes) continue;
      kGates ? ptx::store_transposed(address, pair(0), pair(4))
             : ptx::store_transposed(address, pair(0), pair(4), pair(2), pair(6));
    }
    ptx::order_before_copy_engine();
    ptx::tell_some<Lent::kWritten, Lent::kThreads>();
  }

  GK_DEVICE void write(float (&sums)[T::kSums], uint32_t last_stage, int boxes) const {
    if (!kGates && params.c.present()) add_c(sums);
    if constexpr (T::kLendsStage) {
      if (boxes > 0) stage(sums, last_stage, boxes);
    }
    char* first = element_of(params.out, tile.group, tile.row + row, col);
#pragma unroll
    for (int box = 0; box < T::kWidth / 16; ++box) {
      if (box < boxes || 16 * box >= tile.rows) continue;
#pragma unroll
      for (int j = 4 * box; j < 4 * box + 4; j += kGates ? 2 : 1) {
        const float* own = &sums[sum_of(j)];
        const uint32_t pair =
            ptx::transpose_fragment(cuda::pack_16bit(kType, own[0], own[kGates ? 1 : 2]));
        if (token_of(j) < rows)
          *reinterpret_cast<uint32_t*>(first + 2 * token_of(j) * params.out.row_stride) = pair;
      }
    }
  }
};

template <class T>
GK_DEVICE void finish_decoded_tile(const Params& params, float (&sums)[T::kSums], const Tile& tile,
                                   Seat seat, uint32_t last_stage) {
  const EpilogueParams& epilogue = params.epilogue;
  const bool gates = !T::kTransposed && params.row_gate.present();
  if (epilogue.has_column_terms) {
    const int col =
        (gates ? tile.col / 2 + 8 * seat.warp : tile.col + 16 * seat.warp) + seat.lane / 4;
    const ColumnTerms terms[2] = {column_terms(epilogue, 0, tile.group, col),
                                  column_terms(epilogue, gates, tile.group, gates ? col : col + 8)};
#pragma unroll
    for (int i = 0; i < T::kSums; ++i) sums[i] = terms[i / 2 % 2].apply(sums[i]);
  }
  const auto write = [&]<DType kType>() {
    const int boxes = LentStage<T>(params, tile).boxes;
    gates ? DecodedStore<T, kType, true>{epilogue, tile, seat}.write(sums, last_stage, boxes)
          : DecodedStore<T, kType, false>{epilogue, tile, seat}.write(sums, last_stage, boxes);
  };
  if (gates) {
    with_gating<true>(epilogue, [&](auto gate) {
#pragma unroll
      for (int j = 0; j < T::kSums / 2; ++j) {
        float* own = &sums[j / 2 * 4 + j % 2];
        own[0] = gate(own[0], own[2]);
      }
    });
  }
  if constexpr (is_fp8(T::kTokenType)) {
    epilogue.out.type == DType::bf16 ? write.template operator()<DType::bf16>()
                                     : write.template operator()<DType::f16>();
  } else {
    write.template operator()<T::kTokenType>();
  }
}

}  // namespace gk::hopper
