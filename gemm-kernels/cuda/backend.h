// The CUDA back end. `api/` holds a DeviceGuard around a real run. Plain C++: no CUDA header.
#pragma once

#include "core/call.h"
#include "core/fused.h"
#include "core/problem.h"

namespace gk::cuda {

class DeviceGuard {
 public:
  explicit DeviceGuard(int device);
  ~DeviceGuard();
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  int previous_, device_;
};

void quantize(const QuantizeProblem& problem, Call& call);
void quantize_transposed(const TransposeProblem& problem, Call& call);
void quantize_norm(const NormProblem& problem, Call& call);
void quantize_gated(const GatedProblem& problem, Call& call);
void dequantize(const DequantizeProblem& problem, Call& call);
void gemm(const GemmProblem& problem, Call& call);  // dense and grouped
void gemm_in_runs(const RunsProblem& problem, Call& call);
bool gemm_in_series(const SeriesProblem& problem, Call& call);  // false if one launch cannot
void route(const RouteProblem& problem, Call& call);
void moe(const MoeProblem& problem, Call& call);

}  // namespace gk::cuda
