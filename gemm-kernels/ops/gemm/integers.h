// The arithmetic of products with whole-number sums.
#pragma once

#include "core/formats.h"
#include "ops/gemm/problem.h"

namespace gk {

// Whether one integer sum can run over all of K, with any scales applied after it.
inline bool sums_in_integers(const GemmProblem& problem) {
  return is_integer(problem.a.values.type) && problem.a.scales.col_shift == kWholeAxis &&
         problem.b.scales.col_shift == kWholeAxis;
}

// The longest K, in whole blocks of 128, over which products of these bytes cannot overflow int32.
constexpr int64_t longest_int32_sum(DType a, DType b) {
  const auto largest = [](DType type) { return type == DType::u8 ? 255 : 128; };
  return INT32_MAX / (largest(a) * largest(b)) / 128 * 128;
}

// The epilogue of an int32 result. In fp64 it is exact wherever its terms are whole numbers.
GK_HOST_DEVICE int32_t finish_int32(const GemmProblem& problem, double sum, double bias, double c) {
  // The product may pass 2^53 before `c` cancels it, so what its rounding lost is added last.
  const double product = problem.alpha64 * sum, lost = std::fma(problem.alpha64, sum, -product);
  double value = std::fma(problem.c.present() ? problem.beta64 : 0.0, c, product) + bias;
  if (std::fabs(lost) < 0x1p53) value += lost;
  if (problem.activation == Activation::relu) {
    value = larger(value, 0.0);
  } else if (problem.activation == Activation::relu2) {
    value = larger(value, 0.0) * larger(value, 0.0);
  } else if (problem.activation != Activation::none &&
             value < 32.0) {  // the identity from there on
    value = activate(problem.activation, float(value));
  }
  return round_to_integer<int32_t>(value);
}

// popcount(a xor b), from the product of `depth` signs.
GK_HOST_DEVICE int32_t differing_bits(uint32_t depth, uint32_t product) {
  return int32_t((depth - product) / 2);
}

}  // namespace gk
