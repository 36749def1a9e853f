// Joins weighted means of four values, and writes results.
#pragma once

#include <cfloat>

#include "core/activation.h"
#include "ops/attention/cuda/heads.cuh"
#include "ops/attention/cuda/jobs.cuh"

namespace gk::cuda {

// What a KV head's logits and values are multiplied by. Logits are in powers of two.
struct Factors {
  float logits, values;

  GK_DEVICE explicit Factors(const DecodeParams& p) {
    const PagedAttentionProblem& problem = p.problem;
    const int head = Member(p).kv_head;
    logits = problem.scale * kLog2E * element_or(problem.k.scales, head, 1.0f);
    values = element_or(problem.v.scales, head, 1.0f);
  }
};

// Only the part at a job's start has the sink.
GK_DEVICE float sink_of(const DecodeParams& p, const Job& job, int row) {
  const Matrix& sinks = p.problem.sinks;
  return job.is_start && sinks.present() ? kLog2E * element(sinks, job.rows.head(p, row))
                                         : -INFINITY;
}

GK_DEVICE float inverse_of(float total) { return total == 0.0f ? 0.0f : reciprocal(total); }

// Weights are relative to 2^largest. That is finite from the start, so no difference is NaN.
struct QuadMean {
  float largest = -FLT_MAX, total = 0.0f;
  float4 sums = {};

  GK_DEVICE void raise_to(float next) {
    const float factor = two_to_the(largest - next);
    *this = {
        next, total * factor, {sums.x * factor, sums.y * factor, sums.z * factor, sums.w * factor}};
  }

  // `other.largest` is at most this one's.
  GK_DEVICE void add(const QuadMean& other) {
    const float weight = two_to_the(other.largest - largest);
    total = fmaf(other.total, weight, total);
    sums = {fmaf(other.sums.x, weight, sums.x), fmaf(other.sums.y, weight, sums.y),
            fmaf(other.sums.z, weight, sums.z), fmaf(other.sums.w, weight, sums.w)};
  }

  GK_DEVICE float4 mean(float scale) const {
    const float factor = scale * inverse_of(total);
    return {sums.x * factor, sums.y * factor, sums.z * factor, sums.w * factor};
  }
  GK_DEVICE float lse() const { return largest + __log2f(total); }
};

GK_DEVICE void write_lse(const DecodeParams& p, const BlockRows& rows, int row, float lse) {
  constexpr float kLn2 = 0.693147181f;
  const Tokens& all = p.problem.lse;
  if (all.present()) static_cast<float*>(all.first.data)[rows.offset_in(all, p, row)] = kLn2 * lse;
}

// `offset` is that of the row in the output.
GK_DEVICE void write_quad(const DecodeParams& p, int64_t offset, int quad, float4 mean) {
  const Matrix& out = p.problem.out.first;
  float values[4] = {mean.x, mean.y, mean.z, mean.w};
  if (p.writes_quads) {
    offset += 4 * quad;
    store_four(static_cast<char*>(out.data) + (offset << (out.type == DType::f32 ? 2 : 1)),
               out.type, values);
    return;
  }
#pragma unroll 1
  for (int col = 4 * quad; col < smaller<int>(4 * quad + 4, out.cols); ++col) {
    store_float(out.data, out.type, offset + col * out.col_stride, values[0]);
    values[0] = values[1], values[1] = values[2], values[2] = values[3];
  }
}

}  // namespace gk::cuda
