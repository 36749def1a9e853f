// Chooses the kernels of a scan.
#include "ops/mamba/cuda/scans.h"

namespace gk::cuda {
namespace {

bool suits_tensor_cores(const mamba::ScanInputs& in) {
  const DType type = in.x.type;
  return in.decays_by_head && (type == DType::bf16 || type == DType::f16) && in.B.type == type &&
         in.C.type == type;
}

}  // namespace

void scan(const mamba::Scan& problem, Call& call) {
  if (!problem.out.present() && !problem.final.present()) return;
  if (!suits_tensor_cores(problem.in)) return ssm::recurrent_scan(problem, call);
  if (!problem.out.present()) return ssm::chunked_final_states(problem, call);
  ssm::chunked_scan(problem, call);
}

void scan_backward(const mamba::ScanBackward& problem, Call& call) {
  const bool is_chunked = suits_tensor_cores(problem.in);
  mamba::ScanBackward ungated = problem;
  ungated.in.z = {};
  if (problem.in.z.present()) {
    ungated.d_out = ssm::take_like_x(problem.in, is_chunked ? problem.in.x.type : DType::f32, call);
    scan({ungated.in, ungated.d_out, {}, {}, problem.in.batch}, call);
    ssm::gate_backward(problem, ungated.d_out, call);
  }
  (is_chunked ? ssm::chunked_scan_backward : ssm::recurrent_scan_backward)(ungated, call);
}

}  // namespace gk::cuda
