// The checked calls of hyper-connections. A token is a batch of each matrix that has tokens.
#pragma once

#include "core/call.h"
#include "core/matrix.h"

namespace gk::mhc {

inline constexpr int kStreams = 4, kPairs = kStreams * kStreams;
// Where the mixes of `post` and `comb` start. Those that collapse the streams come first.
inline constexpr int kFirstPost = kStreams, kFirstComb = 2 * kStreams, kMixes = kFirstComb + kPairs;
inline constexpr int kGroups = 3;
inline constexpr int kSaved = 1 + kMixes;  // the norm's factor, then the mixes

struct Gating {
  Matrix scale, base;  // [1, 1, 3] and [1, 1, 24]
  int rounds;
  float eps;
};

struct PreProblem {
  Matrix streams;  // [T, 4, D]
  Matrix fn;       // [4, 24, D]: a batch for each stream
  Gating gating;
  float norm_eps;
  Matrix post, comb;  // [T, 1, 4] and [T, 4, 4], f32
  Matrix x;           // [T, 1, D]
  Matrix saved;       // [T, 1, 25], f32; may be absent
};

struct PostProblem {
  Matrix y, streams, post, comb, out;
};

struct PreBackwardProblem {
  Matrix streams, fn;
  Gating gating;
  Matrix saved, grad_post, grad_comb, grad_x;
  Matrix grad_streams, grad_fn, grad_scale, grad_base;
};

struct PostBackwardProblem {
  Matrix y, streams, post, comb, grad_out;
  Matrix grad_y, grad_streams, grad_post, grad_comb;
};

// Element `index` of a token's f32 matrix, counted along its rows.
template <int kCols>
GK_HOST_DEVICE float& float_at(const Matrix& matrix, int64_t token, int index) {
  return static_cast<float*>(matrix.data)[matrix.offset(token, index / kCols, index % kCols)];
}

}  // namespace gk::mhc

// Only `mhc_pre_backward` is called without tokens.
namespace gk::cpu {
void mhc_pre(const mhc::PreProblem& problem, Call& call);
void mhc_post(const mhc::PostProblem& problem, Call& call);
void mhc_pre_backward(const mhc::PreBackwardProblem& problem, Call& call);
void mhc_post_backward(const mhc::PostBackwardProblem& problem, Call& call);
}  // namespace gk::cpu

namespace gk::cuda {
void mhc_pre(const mhc::PreProblem& problem, Call& call);
void mhc_post(const mhc::PostProblem& problem, Call& call);
void mhc_pre_backward(const mhc::PreBackwardProblem& problem, Call& call);
void mhc_post_backward(const mhc::PostBackwardProblem& problem, Call& call);
}  // namespace gk::cuda
