// The kernels behind both scans, which dispatch.cpp chooses among.
#pragma once

#include "ops/mamba/problem.h"

namespace gk::cuda::ssm {

// Dense workspace for (batch, token, head, channel), with tokens or channels as neighbours as in x.
inline mamba::Array take_like_x(const mamba::ScanInputs& in, DType type, Call& call) {
  const int64_t width = in.heads * in.channels, row = in.tokens * width;
  void* data = call.take(in.batch * row * size_of(type));
  if (!in.decays_by_head && in.x.strides[1] == 1) {
    return {data, type, false, {row, 1, in.channels * in.tokens, in.tokens}};
  }
  return {data, type, in.channels % 8 == 0, {row, width, in.channels, 1}};
}

// The recurrence itself, in fp32, for any problem. The backward passes know no `z`.
void recurrent_scan(const mamba::Scan& problem, Call& call);
void recurrent_scan_backward(const mamba::ScanBackward& problem, Call& call);

// On tensor cores, if decays are by head, and x, B and C have one type of 16 bits and are not
// empty.
void chunked_scan(const mamba::Scan& problem, Call& call);
void chunked_final_states(const mamba::Scan& problem, Call& call);
void chunked_scan_backward(const mamba::ScanBackward& problem, Call& call);

// Writes d_z, and replaces the results before the gate, `ungated`, by their gradients.
void gate_backward(const mamba::ScanBackward& problem, const mamba::Array& ungated, Call& call);

}  // namespace gk::cuda::ssm
