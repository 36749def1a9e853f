#include "ops/gemm/cuda/widen.h"
#include "core/formats.h"
#include "ops/quantize/cuda/decode.h"

namespace gk::cuda {

GemmProblem widened(const GemmProblem& problem, Call& call) {
  GemmProblem wide = problem;
  const DType a_type = problem.a.values.type;
  if (is_integer(a_type)) {
    for (Matrix* side : {&wide.a.values, &wide.b.values}) {
      if (is_packed(side->type)) *side = decoded_copy({*side, {}}, {}, DType::i8, call);
    }
    wide.counts_bits |= a_type == DType::b1;
  } else if (is_packed(problem.b.values.type)) {
    wide.b = decoded_weights(problem.b, problem.b_packing, a_type, call);
    wide.b_packing = {};
  }
  return wide;
}

}  // namespace gk::cuda
