// The forward loop, for either kind of block. A block offers:
//
//   job()                      the present one
//   await_step()               the next step, once its first streamed operand has arrived
//   await_second()             likewise for the second
//   across<operand>(d)         d = own @ streamed.T
//   along<operand>(d, pairs)   d += pairs @ streamed
//   commit(), await_all()      around those, and `settle` for their registers
//   release_...()              after the last use of a tile
#pragma once

#include <cfloat>

#include "ops/attention/tiled/logits.cuh"

namespace gk::cuda::tiled {

// The running softmax of a thread's two rows.
template <class T>
struct RunningRows {
  float largest[2] = {-FLT_MAX, -FLT_MAX};  // finite, so that no difference is NaN
  float totals[2] = {};                     // over this thread's columns
  float corrections[2];                     // which the sums still lack

  GK_DEVICE void to_weights(const Logits<T>& logits, float factor, float (&x)[T::kStep / 2]) {
    if (logits.are_shaped()) logits.shape(x, [](int, float) {}), factor = 1.0f;
    logits.hide(x);
    float next[2] = {-INFINITY, -INFINITY};
#pragma unroll
    for (int i = 0; i < T::kStep / 2; ++i) next[half_of(i)] = fmaxf(next[half_of(i)], x[i]);
    bool is_huge = false;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      next[half] = fmaxf(next[half], __shfl_xor_sync(kAllLanes, next[half], 1));
      next[half] = fmaxf(next[half], __shfl_xor_sync(kAllLanes, next[half], 2));
      next[half] = fmaxf(next[half] * factor, largest[half]);
      corrections[half] = two_to_the(largest[half] - next[half]);
      totals[half] *= corrections[half];
      largest[half] = next[half];
      is_huge |= fabsf(next[half]) > 0x1p20f && next[half] != -FLT_MAX;
    }
    // A huge logit must be rounded as the largest was, or their difference could overflow.
    if (is_huge) {
#pragma unroll
      for (float& value : x) value = __fmul_rn(value, factor);
      factor = 1.0f;
    }
#pragma unroll
    for (int i = 0; i < T::kStep / 2; ++i)
      totals[half_of(i)] += x[i] = two_to_the(fmaf(x[i], factor, -next[half_of(i)]));
    if (logits.drops_some()) logits.drop(x, logits.kept());
  }

  GK_DEVICE void correct(float (&sums)[T::kValueSize / 2]) const {
    if (!__any_sync(kAllLanes, corrections[0] != 1.0f || corrections[1] != 1.0f)) return;
#pragma unroll
    for (int i = 0; i < T::kValueSize / 2; ++i) sums[i] *= corrections[half_of(i)];
  }

  GK_DEVICE void finish(const Params& p, const Job& job, int row, int half,
                        const float (&sums)[T::kValueSize / 2]) const {
    float total = totals[half] + __shfl_xor_sync(kAllLanes, totals[half], 1);
    total += __shfl_xor_sync(kAllLanes, total, 2);
    const float sink = kLog2E * element_or(p.problem.sinks, job.head, -INFINITY);
    const float top = fmaxf(largest[half], sink), correction = two_to_the(largest[half] - top);
    total = fmaf(total, correction, two_to_the(sink - top));
    const float inverse = total == 0.0f ? 0.0f : reciprocal(total);
    write_row(p.results[0], job, row, half, sums, job.value_factor * correction * inverse);
    const Tokens& lse = p.problem.lse;
    if (lse.present() && first_col_of_thread() == 0 && job.first_row + row < job.rows) {
      const int64_t at = lse.offset(job.own_outer, job.own_first + job.first_row + row, job.head);
      static_cast<float*>(lse.first.data)[at] = (top + __log2f(total)) * (1.0f / kLog2E);
    }
  }
};

template <class T, class Block>
GK_DEVICE void attend(const Params& p, Block& block) {
  constexpr int kSlabs = Block::kSlabs;
  const Job& job = block.job();
  RunningRows<T> rows[kSlabs];
  float x[kSlabs][T::kStep / 2], sums[kSlabs][T::kValueSize / 2] = {};
  uint32_t weights[kSlabs][T::kStep / 4];
  Step step;

  const auto to_weights = [&] {
    block.settle(x);
    block.release_first(), block.release_own(step.is_last());
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab)
      rows[slab].to_weights({p, job, step, row_of_thread<kSlabs>(slab)}, job.factor, x[slab]);
  };
  const auto prepare_values = [&] {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab)
      rows[slab].correct(sums[slab]), pack_weights(T::kMath, x[slab], weights[slab]);
  };
  const auto start_values = [&] {
    block.await_second();
    block.template along<1>(sums, weights), block.commit();
  };
  const auto finish_values = [&] {
    block.await_all(), block.settle(sums), block.settle(weights), block.release_second();
  };
  const auto take_step = [&] {
    step = block.await_step();
    block.template across<0>(x), block.commit(), block.await_all();
    to_weights(), prepare_values();
  };

  if (!job.has_steps) {
    block.release_own(true);
  } else if constexpr (Block::kIsAsynchronous) {
    // A step's softmax runs beside the last step's values, and beside the other warpgroup's turn.
    take_step();
#pragma unroll 1
    while (!step.is_last()) {
      step = block.await_step();
      block.take_turn();
      block.template across<0>(x), block.commit();
      start_values();
      block.pass_turn();
      block.await_all_but_last();
      to_weights(), finish_values(), prepare_values();
    }
    start_values(), finish_values();
  } else {
#pragma unroll 1
    do {
      take_step(), start_values(), finish_values();
    } while (!step.is_last());
  }
#pragma unroll
  for (int i = 0; i < 2 * kSlabs; ++i)
    rows[i / 2].finish(p, job, row_of_thread<kSlabs>(i / 2, i % 2), i % 2, sums[i / 2]);
}

}  // namespace gk::cuda::tiled
