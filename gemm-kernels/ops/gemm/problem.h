// The checked calls of the products.
#pragma once

#include "core/activation.h"
#include "core/call.h"
#include "core/groups.h"

namespace gk {

// Makes a product gated: its `b` and `bias` hold the rows of both halves, and its `out` has a
// column for each two of them.
struct RowGate {
  Gate how;
  int32_t step = 0, up_row = 0;

  static RowGate of(const Gate& how, const Matrix& weights, bool interleaved) {
    return {how, interleaved ? 2 : 1, interleaved ? 1 : int32_t(weights.rows / 2)};
  }

  GK_HOST_DEVICE bool present() const { return step != 0; }
  GK_HOST_DEVICE int row_of(int col, int half) const { return col * step + half * up_row; }
};

// out = activation(alpha * a @ b.T + bias + beta * c)
// Beside plain floats, a packed `b` is rounded to their type, before its global scale is applied.
// Integers sum exactly.
struct GemmProblem {
  Operand a;    // [., M, K]
  Operand b;    // [G, N, K]
  Matrix out;   // [., M, N]
  Matrix c;     // like out, and may be out; absent if beta is 0
  Matrix bias;  // [G, 1, N]
  float alpha = 1.0f, beta = 1.0f;
  Activation activation = Activation::none;
  Groups groups;
  Packing b_packing = {};
  bool counts_bits = false;            // a and b are binary operands, widened to int8 signs
  double alpha64 = 1.0, beta64 = 1.0;  // unrounded, for an int32 result
  RowGate row_gate = {};               // only where `cuda::can_gate_rows`
};

struct InputNorm {
  Matrix weight;  // [1, 1, K]; absent for no norm
  float eps = 0.0f, weight_offset = 0.0f;
};

// Rows that a product norms and quantises as it loads them.
struct PlainInput {
  Matrix x;
  InputNorm norm;
};

// A grouped product whose rows come in runs, each of which names its group, in any order.
struct RunsProblem {
  GemmProblem product;  // with Groups::Kind::offsets, but no indices
  Matrix groups;        // [1, 1, runs], i32 or i64; a run with no valid group is skipped
  int64_t run_rows;     // the last run may be shorter
};

// Groups along K whose operands lie one after another, each as a matrix without gaps.
struct SeriesProblem {
  static constexpr int kBlock = 128;

  GemmProblem product;   // as if they lay side by side; with Groups::Kind::along_k, but no indices
  const int64_t* sizes;  // on the host: one for each batch of `out`, in whole blocks
};

namespace cpu {
void gemm(const GemmProblem& problem, Call& call);
void gemm_in_runs(const RunsProblem& problem, Call& call);
}  // namespace cpu

namespace cuda {
void gemm(const GemmProblem& problem, Call& call);
void gemm_in_runs(const RunsProblem& problem, Call& call);
bool gemm_in_series(const SeriesProblem& problem, Call& call);  // false if one launch cannot
}  // namespace cuda

}  // namespace gk
