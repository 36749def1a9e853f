#include "ops/moe/cuda/widen.h"
#include "ops/quantize/cuda/decode.h"

namespace gk::cuda {

namespace {

// Rows `first`, `first + step` and so on, half of all.
Operand half_of(const Operand& whole, int64_t first, int64_t step) {
  auto [both, scales] = whole;
  scales.first_row = first;
  scales.row_step = step;
  const int64_t bytes = first * both.row_stride * size_of(both.type);
  both.data = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(both.data) + bytes);
  both.rows /= 2;
  both.row_stride *= step;
  return {both, scales};
}

}  // namespace

MoeProblem widened(const MoeProblem& problem, Call& call) {
  MoeProblem wide = problem;
  const Operand both =
      decoded_weights(problem.gate_up, problem.gate_up_packing, problem.x.type, call);
  const int64_t step = problem.interleaved ? 2 : 1;
  wide.gate_up = both;
  if (!problem.ungated) {
    wide.gate = half_of(both, 0, step);
    wide.up = half_of(both, problem.interleaved ? 1 : both.values.rows / 2, step);
  }
  wide.down = decoded_weights(problem.down, problem.down_packing, problem.x.type, call);
  wide.gate_up_packing = wide.down_packing = {};
  return wide;
}

}  // namespace gk::cuda
