// The reference puts the zeros back, and leaves the rest to the dense operations.
#include <cstring>

#include "ops/gemm/linear.h"
#include "ops/sparse/problem.h"

namespace gk::cpu {
namespace {

Matrix with_zeros(const Matrix& kept, const Matrix& indices, Call& call) {
  const Matrix whole = take_rows(kept.type, kept.rows, 2 * kept.cols, call);
  if (call.dry_run) return whole;
  const int bytes = size_of(kept.type);
  const auto at = [bytes](const Matrix& matrix, int64_t row, int64_t col) {
    return static_cast<char*>(matrix.data) + matrix.offset(0, row, col) * bytes;
  };
  for (int64_t row = 0; row < kept.rows; ++row) {
    for (int64_t group = 0; group < kept.cols / 2; ++group) {
      const auto [first, second] = kept_places(indices, row, group);
      memset(at(whole, row, 4 * group), 0, 4 * bytes);
      memcpy(at(whole, row, 4 * group + first), at(kept, row, 2 * group), bytes);
      memcpy(at(whole, row, 4 * group + second), at(kept, row, 2 * group + 1), bytes);
    }
  }
  return whole;
}

}  // namespace

void sparse_gemm(const SparseProblem& problem, Call& call) {
  GemmProblem dense = problem.product;
  dense.b.values = with_zeros(dense.b.values, problem.indices, call);
  gemm(dense, call);
}

void sparse_dequantize(const SparseDequantizeProblem& problem, Call& call) {
  const Matrix whole = with_zeros(problem.kept.values, problem.indices, call);
  dequantize({{whole, problem.kept.scales}, problem.out}, call);
}

}  // namespace gk::cpu
