// The quantisers are not emulated. A family that calls their kernels gets their reference.
#include "ops/quantize/problem.h"

namespace gk::cuda {

void quantize(const QuantizeProblem& problem, Call& call) { cpu::quantize(problem, call); }
void quantize_norm(const NormProblem& problem, Call& call) { cpu::quantize_norm(problem, call); }
void quantize_gated(const GatedProblem& problem, Call& call) { cpu::quantize_gated(problem, call); }

}  // namespace gk::cuda
