// After the projection, one kernel makes the gates and collapses the streams. Different blocks do
// the two, so that the collapse never waits for Sinkhorn's rounds.
#include "ops/mhc/cuda/project.h"
#include "ops/mhc/cuda/tokens.cuh"
#include "ptx/cache.cuh"

namespace gk::cuda {
namespace {

// Tokens go in teams. A team's first block makes its gates, with a warp for each token's sums, and
// each further block collapses one token's `kTokenCols` columns.
constexpr int kTeam = kTokenWarps;

struct FinishParams {
  PreProblem problem;
  PanelSums sums;
  Divisor team_blocks;
  uint32_t teams;
};

// A warp adds up a token's first `kCount` sums over the panels.
template <int kCount>
GK_DEVICE void add_panels(const FinishParams& p, int64_t token, float* totals) {
  float sums[kCount] = {};
#pragma unroll 1
  for (int64_t panel = threadIdx.x % 32; panel < p.sums.panels; panel += 32) {
    const float* of_panel = p.sums.values + (panel * p.problem.streams.batches + token) * kSaved;
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums[i] += of_panel[i];
  }
  sum_over_warp(sums);
  if (threadIdx.x % 32 == 0) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) totals[i] = sums[i];
  }
}

struct Shared {
  GateWeights weights;
  float totals[kTeam][kSaved];
};

GK_DEVICE void make_gates(const FinishParams& p, int64_t first_token, Shared& shared) {
  const int count = smaller<int64_t>(p.problem.streams.batches - first_token, kTeam);
  const int thread = threadIdx.x, warp = thread / 32;
  load_gate_weight(shared.weights, p.problem.gating, kTokenThreads - 1 - thread);
  if (warp < count) add_panels<kSaved>(p, first_token + warp, shared.totals[warp]);
  __syncthreads();
  if (thread < count)
    write_gates(p.problem, shared.weights, first_token + thread, shared.totals[thread]);
}

template <class Source>
GK_DEVICE void collapse(const FinishParams& p, Place at, Shared& shared) {
  const PreProblem& problem = p.problem;
  const Source streams{problem.streams};
  typename Source::Fetched fetched[kStreams];
#pragma unroll
  for (int i = 0; i < kStreams; ++i) fetched[i] = streams.fetch(at, i);
  float* totals = shared.totals[0];
  load_gate_weight(shared.weights, problem.gating, kTokenThreads - 1 - threadIdx.x);
  if (threadIdx.x < 32) add_panels<1 + kStreams>(p, at.batch, totals);
  __syncthreads();

  const float factor = norm_factor(totals[0], problem.streams.cols, problem.norm_eps);
  Chunk x = {};
#pragma unroll
  for (int i = 0; i < kStreams; ++i) {
    const float pre = pre_gate(shared.weights.logit(i, totals[1 + i] * factor), problem.gating.eps);
    add_multiple(x, pre, streams.unpack(fetched[i]));
  }
  store_chunk<Source>({problem.x, at}, x);
}

// With few tokens, a miss on these would hold up everything else.
GK_DEVICE void prefetch_row(const Matrix& row) {
  const int64_t bytes = threadIdx.x * row.col_stride * size_of(row.type);
  if (threadIdx.x < row.cols) ptx::prefetch_to_l2(static_cast<const char*>(row.data) + bytes);
}

template <class Source>
__global__ void __launch_bounds__(kTokenThreads)
    finish_tokens(const __grid_constant__ FinishParams p) {
  __shared__ Shared shared;
  // From the last token down, since L2 still holds those that the projection read last.
  const int64_t first_token = int64_t{p.teams - 1 - p.team_blocks.quotient(blockIdx.x)} * kTeam;
  const uint32_t member = p.team_blocks.remainder(blockIdx.x);
  ptx::admit_successor();
  if (blockIdx.x == 0) prefetch_row(p.problem.gating.base), prefetch_row(p.problem.gating.scale);
  ptx::wait_for_predecessor();
  if (member == 0) return make_gates(p, first_token, shared);
  const int64_t token = first_token + (member - 1) % kTeam;
  const int64_t col = int64_t{(member - 1) / kTeam} * kTokenCols + threadIdx.x * kChunk;
  if (token < p.problem.streams.batches) collapse<Source>(p, {token, 0, col}, shared);
}

}  // namespace

void mhc_pre(const PreProblem& problem, Call& call) {
  const Matrix& streams = problem.streams;
  const int64_t teams = ceil_div<int64_t>(streams.batches, kTeam);
  const int64_t team_blocks = 1 + kTeam * ceil_div<int64_t>(streams.cols, kTokenCols);
  const uint32_t blocks = grid_of(teams * team_blocks);
  const FinishParams params{problem, project(streams, problem.fn, call), Divisor(team_blocks),
                            uint32_t(teams)};
  with_common_source(
      [&]<class Source>(Source) {
        launch_kernel(finish_tokens<Source>, {blocks, kTokenThreads}, params, call);
      },
      streams, problem.x);
}

}  // namespace gk::cuda
