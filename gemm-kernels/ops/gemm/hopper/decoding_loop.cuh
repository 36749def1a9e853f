// The main loops for packed weights, which are decoded on their way from a stage to registers.
// wgmma takes them there as its 64-row operand. Every instance sums in the same order.
//
// The loops end at the tile's last stage, and leave its release to the caller.
#pragma once

#include "ops/gemm/decoding/fp8_feed.cuh"
#include "ops/gemm/hopper/stages.cuh"
#include "ptx/wgmma.cuh"

namespace gk::hopper {

// With a gate, a stage has the gate's rows and then as many of the up projection's, and a warp
// takes eight of each.
template <class T, class Feed>
GK_DEVICE Feed feed_for(const Params& params, const Tile& tile, Seat seat) {
  constexpr int kHalf = T::kWeights / 2;
  const RowGate& gate = params.row_gate;
  const bool gates = !T::kTransposed && gate.present();
  const decoding::WarpWeights warp = {tile.group, tile.k_begin * T::kStageCols,
                                      (gates ? 8 : 16) * seat.warp, gates ? kHalf : 8};
  return Feed(params.decoding, warp, seat.lane, [&](int row) {
    return gates ? gate.row_of(tile.col / 2 + row % kHalf, row / kHalf) : tile.col + row;
  });
}

// Starts the products of some steps, with the tokens of the first at `location`.
template <class T, int kSums, int kSteps>
GK_DEVICE void start_steps(float (&sums)[kSums], uint32_t (&weights)[kSteps][1][4],
                           uint32_t location, bool accumulate) {
#pragma unroll
  for (int step = 0; step < kSteps; ++step) ptx::pin(weights[step][0]);
  ptx::pin(sums);
  ptx::begin_products();
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const uint32_t* own = weights[step][0];
    ptx::multiply_from_registers<T::kTokenType>(sums, {own[0], own[1], own[2], own[3]},
                                                ptx::describe_operand(location + 2 * step),
                                                accumulate || step > 0);
  }
  ptx::commit_products();
}

template <class T>
GK_DEVICE uint32_t tokens_at(const MathRing<T>& ring, int row, int byte = 0) {
  return ring.location() + (T::kTokenOffset + row * plan::kStageBytesOfK + byte) / 16;
}

// While one chunk's products run, the next is decoded. A branch among them would cost a fifth.
template <class T, class Feed>
GK_DEVICE void multiply_in_16_bits(Feed feed, Sums<T>& sums, MathRing<T>& ring, int stages) {
  const auto multiply_stage = [&](int turn, bool is_last) {
    ring.wait_until_filled();
    feed.read(ring.operands(), 0);
#pragma unroll
    for (int chunk = 0; chunk < Feed::kChunks; ++chunk) {
      const bool has_next = chunk + 1 < Feed::kChunks;
      typename Feed::Chunk weights;
      feed.decode(turn, chunk, weights);
      if (has_next) feed.read(ring.operands(), chunk + 1);
      start_steps<T>(sums[0], weights, tokens_at<T>(ring, chunk / 2 * T::kTokens, chunk % 2 * 64),
                     true);
      // ptxas would keep the registers of a product that outlasts a turn from all other code.
      ptx::wait_for_products(has_next);
    }
    ptx::pin(sums[0]);
    if (!is_last) ring.release(ring.stage);
    ring.advance_if(!is_last);
  };
  feed.for_each_stage(stages, multiply_stage);
}

// Two warpgroups take the tensor cores by turns, so that one decodes or adds while the other
// multiplies.
template <class T>
struct Turns {
  static constexpr int kFirstBarrier = 4, kThreads = 256;
  static constexpr bool kAreTaken = T::kTokens >= 128 && T::kWarpgroups == 2;

  const int own;

  GK_DEVICE explicit Turns(Seat seat) : own(seat.warp / 4) { pass_if(own == 1); }
  GK_DEVICE void take() const {
    if (kAreTaken) ptx::sync_on<kThreads>(kFirstBarrier + own);
  }
  GK_DEVICE void pass_if(bool is_awaited) const {
    if (kAreTaken && is_awaited) ptx::tell_on<kThreads>(kFirstBarrier + 1 - own);
  }
};

// FP8 tensor cores accumulate with few bits, so each stage's products start from zero. Registers
// hold those of 128 tokens at most.
template <class T, class Feed>
GK_DEVICE void multiply_in_fp8(Feed feed, Sums<T>& sums, MathRing<T>& ring, Seat seat, int stages,
                               int zero) {
  constexpr int kPieces = ceil_div(T::kTokens, 128), kPiece = T::kTokens / kPieces;
  const Turns<T> turns(seat);
  feed.prepare();
#pragma unroll 1
  for (; stages > 0; --stages) {
    decoding::Fragments<T, 4> weights;
    float factors[2], products[kPiece / 2];
    ring.wait_until_filled();
    feed.decode(ring.operands(), weights, factors);
#pragma unroll
    for (int step = 0; step < 4; ++step) ptx::pin(weights[step][0]);
    turns.take();
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      const bool is_last = piece + 1 == kPieces;
      start_steps<T>(products, weights, tokens_at<T>(ring, piece * kPiece), false);
      if (is_last) turns.pass_if(turns.own == 0 || stages > 1);
      if (piece == 0) {
        feed.prepare();
        ptx::divide_schedule(zero);  // or ptxas would wait first
      }
      ptx::wait_for_products(0);
      ptx::pin(products);
      if (is_last && stages > 1) ring.release(ring.stage);
      float* own = &sums[0][piece * kPiece / 2];
#pragma unroll
      for (int i = 0; i < kPiece / 2; ++i)
        own[i] = __fmaf_rn(products[i], factors[i / 2 % 2], own[i]);
    }
    ring.advance_if(stages > 1);
  }
}

template <class T>
GK_DEVICE void multiply_coded_tile(const Params& params, Sums<T>& sums, MathRing<T>& ring,
                                   Seat seat, const Tile& tile) {
  static_assert(T::kParts == 1);
  seat = seat.anew();
  const int stages = held(tile.k_end - tile.k_begin);
  ring.stage = held(ring.stage), ring.phase = held(ring.phase);
#pragma unroll
  for (int i = 0; i < T::kSums; ++i) sums[0][i] = 0.0f;
  if constexpr (is_fp8(T::kTokenType)) {
    const auto token_scales = [&] {
      const Scales& all = params.load.token_scales;
      return static_cast<const float*>(all.data) + tile.group * all.batch_stride + tile.row;
    };
    if (32 * seat.lane < tile.rows) ptx::prefetch_to_l1(token_scales() + 32 * seat.lane);
    decoding::with_fp8_feed<T>(params.decoding, [&]<class Feed>() {
      multiply_in_fp8<T>(feed_for<T, Feed>(params, tile, seat), sums, ring, seat, stages,
                         params.decoding.zero);
    });
    const int first = seat.anew().lane % 4 * 2;
#pragma unroll
    for (int j = 0; j < T::kSums / 2; ++j) {
      const int token = j / 2 * 8 + j % 2, i = j / 2 * 4 + j % 2;
      const float scale = first + token < tile.rows ? token_scales()[first + token] : 0.0f;
      sums[0][i] *= scale, sums[0][i + 2] *= scale;
    }
  } else {
    decoding::with_feed<T>(params.decoding, [&]<class Feed>() {
      multiply_in_16_bits<T>(feed_for<T, Feed>(params, tile, seat), sums, ring, stages);
    });
  }
}

}  // namespace gk::hopper
