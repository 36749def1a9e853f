// The warps that load the operands: one for the weights and one for the tokens.
// With few rows a stage is due every few hundred cycles, so their loops hold nothing but the copy,
// and they wait for the predecessor only once all else is worked out.
#pragma once

#include "ops/gemm/hopper/stages.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"

namespace gk::hopper {

// The box of an operand that begins at `row`.
struct Piece {
  const CUtensorMap* map;
  int row, rows;

  GK_DEVICE Piece(const OperandMaps& maps, const OperandShape& shape, int first_row)
      : map(&maps.whole), row(first_row), rows(first_row < shape.rows ? shape.box_rows : 0) {
    if (shape.rows - first_row == shape.tail_rows) map = &maps.tail, rows = shape.tail_rows;
  }
};

// A tile's operand comes as two pieces if it is gated, packed, loaded for a pair or may be a half,
// and else as one.
template <class T, bool kOfWeights>
GK_DEVICE Piece piece_of(const Params& params, const Tile& tile, int half) {
  const OperandShape& shape = kOfWeights ? params.load.weights : params.load.tokens;
  if (kOfWeights && T::kGated) return {params.weight_maps[half], shape, tile.col};
  if (kOfWeights && T::kDecodes && params.row_gate.present())
    return {params.weight_maps[half], shape, tile.col / 2};
  return {kOfWeights ? params.weight_maps[0] : params.token_maps, shape,
          (kOfWeights ? tile.col : tile.row) + half * shape.box_rows};
}

template <class T, bool kOfWeights, ptx::Delivery kDelivery>
GK_DEVICE void stream_operand(const Params& params, Ring<T>& ring, const Tile& tile) {
  constexpr bool kPaired = kDelivery == ptx::Delivery::to_pair;
  constexpr bool kHalved = kPaired || (kOfWeights ? T::kGated || T::kDecodes : T::kHalvesTiles);
  constexpr int kRowBytes = kOfWeights ? T::kWeightRowBytes : plan::kStageBytesOfK;
  constexpr int kBoxes = kOfWeights ? 1 : T::kDepth, kStepBytes = kBoxes * kRowBytes;
  constexpr int kHalfBytes = (kOfWeights ? T::kWeights : T::kTokens) / 2 * kRowBytes;
  const int own_half = kPaired ? ptx::cluster_rank() : 0;
  const uint32_t offset = (kOfWeights ? 0 : T::kTokenOffset) + own_half * kHalfBytes;
  const uint64_t policy = kDelivery == ptx::Delivery::read_once ? ptx::evict_first_policy() : 0;
  Piece own = piece_of<T, kOfWeights>(params, tile, own_half);
  if (T::kTakesGroupMaps && params.load.group_maps)
    own.map = params.load.group_maps + 2 * tile.group + kOfWeights;
  Piece other = piece_of<T, kOfWeights>(params, tile, 1 - own_half);
  if (!kOfWeights && !kPaired && is_half<T>(tile.rows)) other.rows = 0;
  const int bytes = (own.rows + (kHalved ? other.rows : 0)) * kStepBytes;
  const int batch =
      (kOfWeights ? params.load.weights : params.load.tokens).is_batched ? tile.group : 0;
  const int end = tile.k_end * kStepBytes;

  ptx::wait_for_predecessor();
#pragma unroll 1
  for (int byte = tile.k_begin * kStepBytes; byte < end; byte += kStepBytes) {
    ring.wait_until_empty();
    if (own.rows > 0 && ptx::elect_one()) {
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) {
        ptx::load_box<kDelivery>(ring.operands() + offset + box * 2 * kHalfBytes, ring.filled(),
                                 *own.map, {byte + box * kRowBytes, own.row, batch}, policy);
      }
      if (kHalved && !kPaired && ((kOfWeights && T::kGated) || other.rows > 0)) {
        ptx::load_box<kDelivery>(ring.operands() + offset + kHalfBytes, ring.filled(), *other.map,
                                 {byte, other.row, batch}, policy);
      }
    }
    if (ptx::elect_one()) ptx::arrive_expecting(ring.filled(), bytes);
    ring.advance();
  }
}

// For 16-bit weights that lie as [K, N]: squares of 64 by 64, one after the other.
template <class T>
GK_DEVICE void stream_transposed_weights(const Params& params, Ring<T>& ring, const Tile& tile) {
  const int squares =
      larger(ceil_div(smaller(params.load.weights.rows - tile.col, T::kWeights), 64), 0);
  const int batch = params.load.weights.is_batched ? tile.group : 0;

  ptx::wait_for_predecessor();
#pragma unroll 1
  for (int k_block = tile.k_begin; k_block < tile.k_end; ++k_block, ring.advance()) {
    ring.wait_until_empty();
    if (ptx::elect_one()) ptx::arrive_expecting(ring.filled(), squares * ptx::kSquareBytes);
#pragma unroll 1
    for (int i = 0; i < squares; ++i) {
      if (ptx::elect_one())
        ptx::load_box<ptx::Delivery::plain>(ring.operands() + i * ptx::kSquareBytes, ring.filled(),
                                            params.weight_maps[0].whole,
                                            {2 * (tile.col + 64 * i), 64 * k_block, batch}, 0);
    }
  }
}

// For packed weights that lie as [K, N]. The copy engine gives zeros past the end of K.
template <class T>
GK_DEVICE void stream_transposed_codes(const Params& params, Ring<T>& ring, const Tile& tile) {
  const int byte = tile.col / (8 / T::kCodeBits);
  const int batch = params.load.weights.is_batched ? tile.group : 0;

  ptx::wait_for_predecessor();
#pragma unroll 1
  for (int k_block = tile.k_begin; k_block < tile.k_end; ++k_block, ring.advance()) {
    ring.wait_until_empty();
    if (ptx::elect_one()) {
      ptx::load_box<ptx::Delivery::plain>(ring.operands(), ring.filled(),
                                          params.weight_maps[0].whole,
                                          {byte, T::kStageCols * k_block, batch}, 0);
      ptx::arrive_expecting(ring.filled(), T::kTokenOffset);
    }
  }
}

// Runs while the predecessor does. L2 is coherent, so this is safe even if that is still writing
// the weights; loading them into shared memory would not be.
template <class T>
GK_DEVICE void prefetch_weights(const Params& params, const Tile& tile) {
  const int halves =
      T::kGated || T::kDecodes || params.schedule.pairing == Pairing::weights ? 2 : 1;
  // Blocks that need the same weights take turns.
  const int stride = params.load.prefetch_stride;
  const int begin = tile.k_begin + (stride > 1 ? tile.row / T::kTokens % stride : 0);
  const int end = smaller(tile.k_end, begin + params.load.prefetch_blocks * stride);
#pragma unroll 1
  for (int half = 0; half < halves; ++half) {
    const Piece piece = piece_of<T, true>(params, tile, half);
#pragma unroll 1
    for (int k_block = begin; k_block < end && piece.rows > 0; k_block += stride) {
      if (ptx::elect_one())
        ptx::prefetch_box(*piece.map, {k_block * T::kWeightRowBytes, piece.row, tile.group});
    }
  }
}

template <class T>
GK_DEVICE void load_weights(const Params& params, Ring<T>& ring, const Tile& tile, bool is_first) {
  if constexpr (T::kTransposed && T::kDecodes) {
    stream_transposed_codes<T>(params, ring, tile);
  } else if constexpr (T::kTransposed) {
    stream_transposed_weights<T>(params, ring, tile);
  } else {
    if (is_first && params.load.prefetch_blocks > 0) prefetch_weights<T>(params, tile);
    if (!T::kDecodes && params.schedule.pairing == Pairing::weights) {
      stream_operand<T, true, ptx::Delivery::to_pair>(params, ring, tile);
    } else if (params.load.weights_read_once) {
      stream_operand<T, true, ptx::Delivery::read_once>(params, ring, tile);
    } else {
      stream_operand<T, true, ptx::Delivery::plain>(params, ring, tile);
    }
  }
}

template <class T>
GK_DEVICE void load_tokens(const Params& params, Ring<T>& ring, const Tile& tile) {
  if (params.schedule.pairing == Pairing::tokens) {
    stream_operand<T, false, ptx::Delivery::to_pair>(params, ring, tile);
  } else {
    stream_operand<T, false, ptx::Delivery::plain>(params, ring, tile);
  }
}

// The copy engine may remember other maps from the same addresses.
GK_DEVICE void acquire_group_maps(const LoadParams& load, bool of_weights) {
#pragma unroll 1
  for (int i = of_weights; i < load.group_map_count; i += 2) ptx::acquire_map(load.group_maps[i]);
}

// By one thread.
template <class T>
GK_DEVICE void prefetch_maps(const Params& params) {
  const auto prefetch = [](const OperandMaps& maps, const OperandShape& shape) {
    ptx::prefetch_map(maps.whole);
    if (shape.tail_rows > 0) ptx::prefetch_map(maps.tail);
  };
  prefetch(params.weight_maps[0], params.load.weights);
  prefetch(params.token_maps, params.load.tokens);
  if (T::kGated || (T::kDecodes && params.row_gate.present()))
    prefetch(params.weight_maps[1], params.load.weights);
  if (params.epilogue.has_out_map) ptx::prefetch_map(params.out_map);
}

}  // namespace gk::hopper
