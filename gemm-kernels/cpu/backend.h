// The portable back end: a reference on one thread. Its results are always batch-invariant.
#pragma once

#include "core/call.h"
#include "core/fused.h"
#include "core/problem.h"

namespace gk::cpu {

void quantize(const QuantizeProblem& problem, Call& call);
void quantize_transposed(const TransposeProblem& problem, Call& call);
void quantize_norm(const NormProblem& problem, Call& call);
void quantize_gated(const GatedProblem& problem, Call& call);
void dequantize(const DequantizeProblem& problem, Call& call);
void gemm(const GemmProblem& problem, Call& call);  // dense and grouped
void gemm_in_runs(const RunsProblem& problem, Call& call);
void route(const RouteProblem& problem, Call& call);
void moe(const MoeProblem& problem, Call& call);

}  // namespace gk::cpu
