// The main loop of tiles that have registers for one product only. A warpgroup cannot start a
// product before it has added the last one to its sums, and that takes about as long as the other
// warpgroup's product. So all else happens while the warpgroup's own product runs.
#pragma once

#include "ops/gemm/hopper/mainloop.cuh"

namespace gk::hopper {

// For each run of a part's columns that share a scale, its product with the thread's two rows'.
template <class T>
struct Factors {
  static constexpr int kRun = T::kWeightsPerScale;
  static constexpr int kRuns = ceil_div(T::kWidth, kRun);
  static_assert(T::kParts == 1 || T::kWidth % kRun == 0 || 2 * (T::kWidth % kRun) == kRun);

  float values[kRuns][2];

  GK_DEVICE Factors(uint32_t set, uint32_t first_row, int part) {
    const float rows[2] = {ptx::shared_at<float>(set + first_row),
                           ptx::shared_at<float>(set + first_row + 32)};
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const float weight =
          ptx::shared_at<float>(set + T::kWeightScaleOffset + 4 * (part * T::kWidth / kRun + run));
      values[run][0] = __fmul_rn(rows[0], weight), values[run][1] = __fmul_rn(rows[1], weight);
    }
  }

  // Rounds as `ProductScales` does.
  GK_DEVICE void add(Sums<T>& sums, const float (&product)[T::kSums], int part) const {
#pragma unroll
    for (int i = 0; i < T::kSums; ++i) {
      const int run = (part * T::kWidth % kRun + i / 4 * 8) / kRun;
      sums[part][i] = __fmaf_rn(product[i], values[run][i / 2 % 2], sums[part][i]);
    }
    ptx::pin(sums[part]);
  }
};

// In a tile that `is_half`, warpgroup w multiplies part w of the first 64 rows, into its last sums.
//
// `last_is_due` runs before the last part's sums are first written, and `first_is_final` once the
// first of two parts' sums are. Both run beside a product.
template <class T, bool kHalf, class Due, class Final>
  requires(T::kInFlight == 1)
GK_DEVICE void multiply_wide_tile(Sums<T>& sums, MathRing<T>& ring, Seat seat, int lead, int stages,
                                  Due&& last_is_due, Final&& first_is_final) {
  constexpr int kLast = T::kParts - 1, kFirst = kHalf ? kLast : 0;
  const int warpgroup = seat.warp / 4;
  const auto weights_of = [&](int part) { return kHalf ? warpgroup : part; };
  const uint32_t first_row =
      held(4 * (lead + 16 * (kHalf ? seat.warp % 4 : seat.warp) + seat.lane / 4), seat.lane);

  const auto multiply_stage = [&](bool is_first, bool may_be_last) {
    const uint32_t location = ring.location(), set = ring.scales();
    const int stage = ring.stage;
#pragma unroll
    for (int part = kFirst; part <= kLast; ++part) {
      const Factors<T> factors(set, first_row, weights_of(part));
      float product[T::kSums];
      ptx::begin_products();
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        start_step<T>(product, location, kHalf ? 0 : warpgroup, weights_of(part), step, step > 0);
        if (step == 0 && part == kFirst) ring.advance(), --stages;
        if (step == 0 && part == kLast) ring.peek();
        // The branch comes before the last step, because ptxas lets additions give way to other
        // warps' products only if no branch parts them from their own.
        if (step == 2 && part == kLast) {
          ptx::commit_products();
          if (!ring.seen_filled && (!may_be_last || stages > 0)) ring.wait_until_filled();
          ptx::begin_products();
        }
      }
      ptx::commit_products();
      if (part == kLast && is_first) last_is_due();
      if (part > kFirst && may_be_last && stages == 0) first_is_final();
      ptx::wait_for_products(0);
      ptx::pin(product);
      if (part == kLast) ring.release(stage);
      if (is_first) clear(sums[part]);
      factors.add(sums, product, part);
    }
  };

  ring.wait_until_filled();
  multiply_stage(true, true);
#pragma unroll 1
  while (stages > T::kUnroll) {
#pragma unroll
    for (int i = 0; i < T::kUnroll; ++i) multiply_stage(false, false);
  }
#pragma unroll 1
  while (stages > 0) multiply_stage(false, true);
}

// Narrower tiles add one product while the next one runs, as the other kernels do.
template <class T, bool kHalf, class Due, class Final>
  requires(T::kInFlight > 1)
GK_DEVICE void multiply_wide_tile(Sums<T>& sums, MathRing<T>& ring, Seat seat, int lead, int stages,
                                  Due&& last_is_due, Final&&) {
  last_is_due();
  multiply_scaled_tile<T>(sums, ring, ScalePlaces<T>(seat, lead), seat.warp / 4, stages);
}

// Gives the first warpgroup both parts of a half tile, as it would have them in a whole one.
template <class T>
GK_DEVICE void join_halves(const Params& params, const float (&own)[T::kSums], Sums<T>& sums,
                           Seat seat) {
  const Unaligned<T> copy(seat.lane);
  const uint32_t first = Stages<T>(params.shared).operands + params.shared.staging +
                         4 * (seat.warp % 4 * 32 * T::kSums + seat.lane);
  // One at a time: see `Unaligned`.
  const auto place = [&](int i)->volatile float& { return ptx::shared_at<float>(first + 128 * i); };
  ptx::wait_for_store_reads();
  ptx::sync_some<32 * T::kWarps>();
  if (seat.warp >= 4) {
#pragma unroll
    for (int i = 0; i < T::kSums; ++i) place(i) = own[i];
  }
  ptx::sync_some<32 * T::kWarps>();
#pragma unroll
  for (int i = 0; i < T::kSums; ++i) sums[0][i] = copy(own[i]), sums[1][i] = place(i);
  ptx::sync_some<32 * T::kWarps>();
}

}  // namespace gk::hopper
