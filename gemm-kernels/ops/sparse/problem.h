// The checked calls with 2:4 sparse weights, whose form gemm_kernels/sparse.h describes.
#pragma once

#include "ops/gemm/problem.h"

namespace gk {

// log2 of the fewest columns that share a scale.
inline constexpr int kLeastSparseShift = 5;

struct SparseProblem {
  GemmProblem product;  // with no groups; `b.values` is [1, N, K / 2], and its scales follow K
  Matrix indices;       // [1, N, ceil(K / 8)], u8
};

struct SparseDequantizeProblem {
  Operand kept;  // like `product.b` above
  Matrix indices, out;
};

// Of eight groups' places, each pair that does not rise becomes 0 and 1. The tensor cores' result
// for such a pair is undefined.
GK_HOST_DEVICE constexpr uint32_t rising_places(uint32_t places) {
  constexpr uint32_t kFirsts = 0x33333333, kFours = 0x44444444;
  const uint32_t rises = ((places >> 2 & kFirsts) + (~places & kFirsts)) & kFours;
  const uint32_t mask = (rises >> 2) * 15;
  return (places & mask) | (kFours & ~mask);
}
static_assert(rising_places(0xfedcba98) == 0x4edc4498 && rising_places(0x76543210) == 0x44444444);

struct KeptPlaces {
  int first, second;
};

GK_HOST_DEVICE KeptPlaces kept_places(const Matrix& indices, int64_t row, int64_t group) {
  const uint8_t byte = static_cast<const uint8_t*>(indices.data)[indices.offset(0, row, group / 2)];
  const int places = rising_places(byte) >> group % 2 * 4 & 15;
  return {places & 3, places >> 2};
}

namespace cpu {
void sparse_gemm(const SparseProblem& problem, Call& call);
void sparse_dequantize(const SparseDequantizeProblem& problem, Call& call);
}  // namespace cpu

namespace cuda {
void sparse_gemm(const SparseProblem& problem, Call& call);
void sparse_dequantize(const SparseDequantizeProblem& problem, Call& call);
}  // namespace cuda

}  // namespace gk
