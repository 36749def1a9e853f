// Joins weighted means of four values, and writes them.
#pragma once

#include <cfloat>

#include "core/activation.h"
#include "device/convert.cuh"
#include "ops/attention/cuda/jobs.cuh"

namespace gk::cuda {

// Weights are relative to 2^largest. That is finite from the start, so no difference is NaN.
struct QuadMean {
  float largest = -FLT_MAX, total = 0.0f;
  float4 sums = {};

  GK_DEVICE void add(const QuadMean& other) {
    const float next = fmaxf(largest, other.largest);
    const float own = two_to_the(largest - next), theirs = two_to_the(other.largest - next);
    const auto mixed = [&](float a, float b) { return fmaf(a, own, b * theirs); };
    *this = {next,
             mixed(total, other.total),
             {mixed(sums.x, other.sums.x), mixed(sums.y, other.sums.y), mixed(sums.z, other.sums.z),
              mixed(sums.w, other.sums.w)}};
  }

  GK_DEVICE float4 mean(float scale) const {
    const float factor = total == 0.0f ? 0.0f : __fdividef(scale, total);
    return {sums.x * factor, sums.y * factor, sums.z * factor, sums.w * factor};
  }
  GK_DEVICE float lse() const { return largest + log2f(total); }
};

GK_DEVICE void write_result(const DecodeParams& p, const BlockRows& rows, int row, int quad,
                            const QuadMean& result, float scale, bool is_real) {
  const Matrix& out = p.out.first;
  const float4 mean = result.mean(scale);
  float values[4] = {mean.x, mean.y, mean.z, mean.w};
  int64_t offset = rows.offset_in(p.out, p, row) + 4 * quad * out.col_stride;
  asm volatile("" : "+l"(offset), "+f"(values[0]));  // so that a rehearsal gets this far
  if (!is_real) return;
  if (p.writes_quads) {
    store_four(static_cast<char*>(out.data) + offset * size_of(out.type), out.type, values);
  } else {
#pragma unroll 1
    for (int col = 4 * quad; col < smaller<int>(4 * quad + 4, out.cols); ++col) {
      store_float(out.data, out.type, offset, values[0]);
      values[0] = values[1], values[1] = values[2], values[2] = values[3];
      offset += out.col_stride;
    }
  }
  if (quad == 0 && p.lse.present()) {
    constexpr float kLn2 = 0.693147181f;
    static_cast<float*>(p.lse.first.data)[rows.offset_in(p.lse, p, row)] = kLn2 * result.lse();
  }
}

}  // namespace gk::cuda
