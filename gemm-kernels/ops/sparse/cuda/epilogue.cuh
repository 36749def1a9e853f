// From a tile's sums in shared memory to the result, or to its part of a split sum.
#pragma once

#include "ops/gemm/cuda/epilogue.cuh"
#include "ops/sparse/cuda/stage.cuh"

namespace gk::cuda::sparse {

// Of a token's sums. The extra words keep a warp's stores on different banks.
template <class T>
inline constexpr int kSumsPitch = 4 * (T::kWeights + 4);

// What the loop has left to multiply a row's sums by.
GK_DEVICE float final_scale(const Params& p, const Scales& scales, int64_t row) {
  if (p.scales_in_loop || !scales.present()) return 1.0f;
  return load_factor(scales.data, scales.type, scales.offset(0, row, 0));
}

template <class T>
GK_DEVICE void finish_fours(const Params& p, Corner corner, int tokens, uint32_t sums) {
  struct alignas(16) Four {
    typename T::Sum sums[4];
  };
  constexpr int kAcross = T::kWeights / 4;
  const GemmProblem& product = p.product;
  const Matrix& out = product.out;
  const int weight = threadIdx.x % kAcross * 4;
  const int64_t col = corner.weight + weight;
  if (col >= out.cols) return;
  float scales[4], bias[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    scales[i] = T::kBytes == 1 ? final_scale(p, product.b.scales, col + i) : 1.0f;
    bias[i] = load_or_zero(product.bias, {0, 0, col + i});
  }
#pragma unroll 1
  for (int token = threadIdx.x / kAcross; token < tokens; token += T::kThreads / kAcross) {
    const int64_t row = corner.token + token;
    const Four four = ptx::shared_at<Four>(sums + token * kSumsPitch<T> + 4 * weight);
    const float scale = T::kBytes == 1 ? final_scale(p, product.a.scales, row) : 1.0f;
    float values[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      values[i] = fmaf(product.alpha, float(four.sums[i]) * scale * scales[i], bias[i]);
      if (product.c.present())
        values[i] = fmaf(product.beta, load_or_zero(product.c, {0, row, col + i}), values[i]);
      values[i] = activate(product.activation, values[i]);
    }
    store_four<true>(static_cast<char*>(out.data) + out.offset(0, row, col) * size_of(out.type),
                     out.type, values);
  }
}

template <class T>
GK_DEVICE void finish_tile(const Params& p, Corner corner, int split, uint32_t sums) {
  using Sum = typename T::Sum;
  const GemmProblem& product = p.product;
  const int tokens = smaller<int64_t>(product.out.rows - corner.token, T::kTokens);
  if (p.stores_fours && !p.parts.present()) return finish_fours<T>(p, corner, tokens, sums);

  const int weight = threadIdx.x % T::kWeights;
  const int64_t col = corner.weight + weight;
  if (col >= product.out.cols) return;
#pragma unroll 1
  for (int token = threadIdx.x / T::kWeights; token < tokens; token += T::kThreads / T::kWeights) {
    const int64_t row = corner.token + token;
    const Sum sum = ptx::shared_at<Sum>(sums + token * kSumsPitch<T> + 4 * weight);
    if (p.parts.present()) {
      static_cast<Sum*>(p.parts.data)[p.parts.offset(split, row, col)] = sum;
    } else {
      const float scaled = float(sum) * final_scale(p, product.a.scales, row) *
                           final_scale(p, product.b.scales, col);
      finish_element(product, {0, row, col}, scaled, load_or_zero(product.bias, {0, 0, col}));
    }
  }
}

}  // namespace gk::cuda::sparse
