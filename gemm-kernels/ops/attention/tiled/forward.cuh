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

// The running softmax of a thread's two rows. A weight is 2 to the logit less its row's base.
template <class T>
struct RunningRows {
  // The largest weight is 2 to this, so that a type of little range holds the faint ones too.
  static constexpr float kHeadroom = T::kWeighsInFp8 ? 8 : T::kMath == DType::f16 ? 14 : 0;
  static constexpr float kHuge = 0x1p20f;

  float largest[2] = {-FLT_MAX, -FLT_MAX};  // of the bases; finite, so that no difference is NaN
  float totals[2] = {};                     // over this thread's columns
  float corrections[2];                     // which the sums still lack
  float shares[2];                          // in FP8, the factors of this step's weights

  // In FP8 each step has a base of its own, so that one heavy key flushes no later ones to zero.
  template <class BeforePowers>
  GK_DEVICE void to_weights(const Logits<T>& logits, float factor, float (&x)[T::kStep / 2],
                            BeforePowers before_powers) {
    if (logits.are_shaped()) logits.shape(x, [](int, float) {}), factor = 1.0f;
    logits.hide(x);
    float bases[2] = {-INFINITY, -INFINITY};
#pragma unroll
    for (int i = 0; i < T::kStep / 2; ++i) bases[half_of(i)] = fmaxf(bases[half_of(i)], x[i]);
    bool is_huge = false;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float& base = bases[half];
      base = fmaxf(base, __shfl_xor_sync(kAllLanes, base, 1));
      base = fmaxf(base, __shfl_xor_sync(kAllLanes, base, 2)) * factor;
      if (kHeadroom > 0 && fabsf(base) <= kHuge) base -= kHeadroom;
      const float next = fmaxf(base, largest[half]);
      base = T::kWeighsInFp8 ? fmaxf(base, -FLT_MAX) : next;
      if constexpr (T::kWeighsInFp8) shares[half] = two_to_the(base - next);
      corrections[half] = two_to_the(largest[half] - next);
      totals[half] *= corrections[half];
      largest[half] = next;
      is_huge |= fabsf(base) > kHuge && base != -FLT_MAX;
    }
    // A huge logit must be rounded as the largest was, or their difference could overflow.
    if (is_huge) {
#pragma unroll
      for (float& value : x) value = __fmul_rn(value, factor);
      factor = 1.0f;
    }
    before_powers();
    float of_step[2] = {};
    float* sums = T::kWeighsInFp8 ? of_step : totals;
#pragma unroll
    for (int i = 0; i < T::kStep / 2; ++i)
      sums[half_of(i)] += x[i] = two_to_the(fmaf(x[i], factor, -bases[half_of(i)]));
    if constexpr (T::kWeighsInFp8)
      totals[0] += of_step[0] * shares[0], totals[1] += of_step[1] * shares[1];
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

// FP8 wgmma keeps about 14 bits of a sum, so each step's is added to the others in fp32.
template <class T, class Block>
GK_DEVICE void add_fp8_values(Block& block, const RunningRows<T>& rows,
                              uint32_t (&weights)[1][T::kStep / 8],
                              float (&sums)[T::kValueSize / 2]) {
  constexpr int kParts = kLineBytes / T::kStep, kCount = T::kValueSize / 2 / kParts;
  block.await_second();
#pragma unroll
  for (int part = 0; part < kParts; ++part) {
    float of_step[1][kCount];
    block.along_fp8(of_step, weights, part), block.commit();
    if (part == 0) rows.correct(sums);
    block.await_all(), block.settle(of_step), block.settle(weights);
    if (part == kParts - 1) block.release_second();
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      sums[part * kCount + i] += of_step[0][i] * rows.shares[half_of(i)];
  }
}

template <class T, class Block>
GK_DEVICE void attend(const Params& p, Block& block) {
  constexpr int kSlabs = Block::kSlabs;
  const Job& job = block.job();
  RunningRows<T> rows[kSlabs];
  float x[kSlabs][T::kStep / 2], sums[kSlabs][T::kValueSize / 2] = {};
  uint32_t weights[kSlabs][T::kStep / 8 * size_of(T::kMath)];
  Step step;

  // In FP8 the powers take as long as the products, so the warpgroups take turns at those.
  const auto to_weights = [&] {
    block.settle(x);
    block.release_first(), block.release_own(step.is_last());
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      rows[slab].to_weights({p, job, step, row_of_thread<kSlabs>(slab)}, job.factor, x[slab], [&] {
        if constexpr (T::kWeighsInFp8) block.take_turn(), block.settle(x);
      });
    }
  };
  const auto take_step = [&] {
    step = block.await_step();
    block.template across<0>(x), block.commit(), block.await_all();
    to_weights();
  };

  if (!job.has_steps) {
    block.release_own(true);
  } else if constexpr (T::kWeighsInFp8) {
#pragma unroll 1
    do {
      take_step();
      block.pass_turn();
      pack_fp8_weights(x[0], weights[0]);
      add_fp8_values(block, rows[0], weights, sums[0]);
    } while (!step.is_last());
  } else {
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
    if constexpr (Block::kIsAsynchronous) {
      // A step's softmax runs beside the last step's values, and beside the other warpgroup's turn.
      take_step(), prepare_values();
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
        take_step(), prepare_values(), start_values(), finish_values();
      } while (!step.is_last());
    }
  }
#pragma unroll
  for (int i = 0; i < 2 * kSlabs; ++i)
    rows[i / 2].finish(p, job, row_of_thread<kSlabs>(i / 2, i % 2), i % 2, sums[i / 2]);
}

}  // namespace gk::cuda::tiled
