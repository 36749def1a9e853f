// What the epilogues share: the terms of a column, gating, and addresses in the output.
#pragma once

#include "core/activation.h"
#include "device/convert.cuh"
#include "ops/gemm/hopper/params.h"
#include "ptx/shared.cuh"
#include "ptx/tma.cuh"

namespace gk::hopper {

struct alignas(8) ColumnTerms {
  float factor = 1.0f;
  float bias = -0.0f;  // adding it changes no bit, not even the sign of a zero

  GK_DEVICE float apply(float sum) const { return __fmaf_rn(sum, factor, bias); }
};

// `half` is 1 for the up half of a gated product.
GK_DEVICE ColumnTerms column_terms(const EpilogueParams& params, int half, int group, int col) {
  ColumnTerms terms{params.alpha};
  if (col >= params.out.cols) return terms;
  const Scales& scales = params.column_scales[half];
  const Matrix& bias = params.bias[half];
  if (scales.present()) {
    terms.factor = __fmul_rn(
        terms.factor, cuda::load_factor(scales.data, scales.type, scales.offset(group, col, 0)));
  }
  if (bias.present())
    terms.bias = cuda::load_factor(bias.data, bias.type, bias.offset(group, 0, col));
  return terms;
}

// To four neighbouring sums of a thread, whose two columns have their terms in shared memory.
GK_DEVICE void apply_terms(uint32_t address, const float* sums, float* results) {
  const float4 pair = ptx::shared_at<float4>(address);
  const ColumnTerms terms[2] = {{pair.x, pair.y}, {pair.z, pair.w}};
#pragma unroll
  for (int i = 0; i < 4; ++i) results[i] = terms[i % 2].apply(sums[i]);
}

// Called before a tile's main loop, so that the epilogue does not wait for memory.
GK_DEVICE void prefetch_column_terms(const EpilogueParams& params, int group, int col,
                                     int half = 0) {
  if (col >= params.out.cols) return;
  const Scales& scales = params.column_scales[half];
  const Matrix& bias = params.bias[half];
  if (scales.present()) {
    ptx::prefetch_to_l1(static_cast<const char*>(scales.data) +
                        scales.offset(group, col, 0) * size_of(scales.type));
  }
  if (bias.present()) {
    ptx::prefetch_to_l1(static_cast<const char*>(bias.data) +
                        bias.offset(group, 0, col) * size_of(bias.type));
  }
}

GK_DEVICE char* element_of(const Matrix& matrix, int group, int row, int col) {
  return static_cast<char*>(matrix.data) + matrix.offset(group, row, col) * size_of(matrix.type);
}

// Called before the main loop too, for what a warp's 16 rows are added to. Two lanes take a row,
// and a line at a time.
GK_DEVICE void prefetch_addend(const Matrix& addend, int group, int row, int first_col, int cols,
                               int lane) {
  const int line = 128 / size_of(addend.type), end = smaller(first_col + cols, int(addend.cols));
#pragma unroll 1
  for (int col = first_col + lane % 2 * line; col < end; col += 2 * line)
    ptx::prefetch_to_l2(element_of(addend, group, row, col));
}

// Runs `body` with a function of gate and up, so that the common kinds of gate cost no branch.
// With `kSiluOnly`, the gate `is_uncapped_silu`.
template <bool kSiluOnly = false, class Body>
GK_DEVICE void with_gating(const EpilogueParams& params, Body&& body) {
  const auto by = [&](const Gate& how) {
    body([&](float gate, float up) { return gated(how, gate, up); });
  };
  Gate how = params.gating;
  if (params.is_swiglu) {
    body([](float gate, float up) { return swiglu(gate, up); });
  } else if (kSiluOnly || is_uncapped_silu(how)) {
    how.activation = Activation::silu;
    how.gate_cap = how.up_cap = 0.0f;
    by(how);
  } else {
    by(how);
  }
}

GK_DEVICE void store_out_scale(const EpilogueParams& params, int group, int row, int col,
                               float scale) {
  static_cast<float*>(params.out_scales.data)[params.out_scales.offset(group, row, col)] = scale;
}

}  // namespace gk::hopper
