// The warps that load the operands: one for the weights and one for the tokens. With few rows a
// stage is due every hundred cycles or so, so their loops hold nothing but the copy.
#pragma once

#include "hopper/ring.cuh"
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

// A tile's operand comes as two pieces if it is gated or loaded for a pair, and else as one.
template <class T, bool kOfWeights>
GK_DEVICE Piece piece_of(const Params& params, const Tile& tile, int half) {
  const OperandShape& shape = kOfWeights ? params.load.weights : params.load.tokens;
  if (kOfWeights && T::kGated) return {params.weight_maps[half], shape, tile.col};
  return {kOfWeights ? params.weight_maps[0] : params.token_maps, shape,
          (kOfWeights ? tile.col : tile.row) + half * shape.box_rows};
}

// By one thread.
template <class T, bool kOfWeights, ptx::Delivery kDelivery>
GK_DEVICE void stream_operand(const Params& params) {
  constexpr bool kPaired = kDelivery == ptx::Delivery::to_pair;
  constexpr bool kHalved = kPaired || (kOfWeights && T::kGated);
  constexpr int kHalfBytes = (kOfWeights ? T::kWeights : T::kTokens) / 2 * plan::kStageBytesOfK;
  const int own_half = kPaired ? ptx::cluster_rank() : 0;
  const uint32_t offset = (kOfWeights ? 0 : T::kTokenOffset) + own_half * kHalfBytes;
  const uint64_t policy = kDelivery == ptx::Delivery::read_once ? ptx::evict_first_policy() : 0;

  Ring<T> ring(params);
  for_each_tile(params, [&](const Tile& tile, KRange range) {
    const Piece own = piece_of<T, kOfWeights>(params, tile, own_half);
    const Piece other = piece_of<T, kOfWeights>(params, tile, 1 - own_half);
    const int bytes = (own.rows + (kHalved ? other.rows : 0)) * plan::kStageBytesOfK;
    const int batch = kOfWeights || params.load.batched_tokens ? tile.group : 0;
    return [=, &ring, &params] {
      if (kOfWeights) trace(params, 2);  // TRACE
      const int end = range.end * plan::kStageBytesOfK;
#pragma unroll 1
      for (int byte = range.begin * plan::kStageBytesOfK; byte < end;
           byte += plan::kStageBytesOfK) {
        ring.wait_until_empty();
        ptx::arrive_expecting(ring.filled(), bytes);
        if (own.rows > 0) {
          ptx::load_box<kDelivery>(ring.operands() + offset, ring.filled(), *own.map,
                                   {byte, own.row, batch}, policy);
          if constexpr (kHalved && !kPaired) {
            ptx::load_box<kDelivery>(ring.operands() + kHalfBytes, ring.filled(), *other.map,
                                     {byte, other.row, batch}, policy);
          }
        }
        ring.advance();
      }
    };
  });
}

// Runs while the predecessor does. L2 is coherent, so this is safe even if that is still writing
// the weights; loading them into shared memory would not be.
template <class T>
GK_DEVICE void prefetch_weights(const Params& params) {
  const int halves = T::kGated || params.schedule.pairing == Pairing::weights ? 2 : 1;
  TileWalk walk{params.schedule};
  const KRange range = walk.k_range();
  int left = params.load.prefetch_blocks;
  while (left > 0 && walk.next()) {
    const int end = smaller(range.end, range.begin + left);
    left -= end - range.begin;
#pragma unroll 1
    for (int half = 0; half < halves; ++half) {
      const Piece piece = piece_of<T, true>(params, walk.tile, half);
#pragma unroll 1
      for (int k_block = range.begin; k_block < end && piece.rows > 0; ++k_block) {
        ptx::prefetch_box(*piece.map, {k_block * plan::kStageBytesOfK, piece.row, walk.tile.group});
      }
    }
  }
}

GK_DEVICE void prefetch_maps(const OperandMaps& maps, const OperandShape& shape) {
  ptx::prefetch_map(maps.whole);
  if (shape.tail_rows > 0) ptx::prefetch_map(maps.tail);
}

template <class T>
GK_DEVICE void load_weights(const Params& params) {
  prefetch_maps(params.weight_maps[0], params.load.weights);
  if constexpr (T::kGated) prefetch_maps(params.weight_maps[1], params.load.weights);
  if (params.load.schedule_is_early && params.load.prefetch_blocks > 0) prefetch_weights<T>(params);
  if (params.schedule.pairing == Pairing::weights) {
    stream_operand<T, true, ptx::Delivery::to_pair>(params);
  } else if (params.load.weights_read_once) {
    stream_operand<T, true, ptx::Delivery::read_once>(params);
  } else {
    stream_operand<T, true, ptx::Delivery::plain>(params);
  }
  if (!(params.knobs & 2)) ptx::admit_successor();
}

template <class T>
GK_DEVICE void load_tokens(const Params& params) {
  prefetch_maps(params.token_maps, params.load.tokens);
  if (params.epilogue.bulk_boxes) ptx::prefetch_map(params.out_map);
  if (params.schedule.pairing == Pairing::tokens) {
    stream_operand<T, false, ptx::Delivery::to_pair>(params);
  } else {
    stream_operand<T, false, ptx::Delivery::plain>(params);
  }
}

}  // namespace gk::hopper
