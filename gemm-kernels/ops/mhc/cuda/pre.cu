// After the projection, one kernel makes the gates and collapses what the projection has left.
// Different blocks do the two, so that the collapse never waits for Sinkhorn's rounds.
#include "ops/mhc/cuda/bands.cuh"
#include "ptx/cache.cuh"

namespace gk::cuda {
namespace {

constexpr int kGateTokens = kTokenThreads / kCrew;  // of a block
constexpr int kTurnsAtOnce = 2;

// The first blocks make gates. Each further one has `kTokenCols` columns of every `stride`th token.
struct FinishParams {
  PreProblem problem;
  Projection projection;
  uint32_t gate_blocks, stride;
  Divisor spans;
};

// A crew adds up a token's first `kCount` sums, which start as zeros.
template <int kCount>
GK_DEVICE void add_bands(const BandSums& sums, int64_t token, float (&totals)[kCount]) {
  constexpr int kSteps = 2;  // whose loads are in flight together
#pragma unroll 1
  for (int64_t first = crew_lane(); first < sums.bands; first += kSteps * kCrew) {
    float values[kSteps][kCount];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int64_t band = first + step * kCrew;
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        values[step][i] = band < sums.bands ? *sums.at(token, band, i) : 0.0f;
    }
#pragma unroll
    for (int i = 0; i < kSteps * kCount; ++i) totals[i % kCount] += values[i / kCount][i % kCount];
  }
  sum_over_crew(totals);
}

// Each lane gives the weight of its own number.
GK_DEVICE GateWeights weights_of_warp(float own) {
  GateWeights weights;
#pragma unroll
  for (int i = 0; i < GateWeights::kCount; ++i) weights.values[i] = __shfl_sync(kAllLanes, own, i);
  return weights;
}

GK_DEVICE float weight_of_lane(const Gating& gating) {
  return gate_weight(gating, smaller<int>(threadIdx.x % 32, GateWeights::kCount - 1));
}

GK_DEVICE void make_gates(const FinishParams& p) {
  const int64_t last = p.problem.streams.batches - 1;
  const int64_t token = int64_t{blockIdx.x} * kGateTokens + threadIdx.x / kCrew;
  const float weight = weight_of_lane(p.problem.gating);
  float totals[kSaved] = {};
  add_bands(p.projection.sums, smaller(token, last), totals);
  const GateWeights weights = weights_of_warp(weight);
  if (crew_lane() == 0 && token <= last) write_gates(p.problem, weights, token, totals);
}

// Tokens that lie whole turns from `at` need this warp's collapse from here on.
GK_DEVICE int64_t first_token_left(const FinishParams& p, Place at) {
  const Progress& progress = p.projection.progress;
  if (!progress.turns) return 0;
  const Matrix& streams = p.problem.streams;
  const int64_t band = smaller(at.col, streams.cols - 1) * size_of(streams.type) / kBandBytes;
  const uint32_t turns = progress.of(band, at.batch % progress.period);
  return int64_t{__reduce_min_sync(kAllLanes, turns)} * progress.period;
}

template <class Source>
GK_DEVICE void collapse(const FinishParams& p, Place at) {
  const Source streams{p.problem.streams};
  typename Source::Fetched fetched[kStreams];
#pragma unroll
  for (int i = 0; i < kStreams; ++i) fetched[i] = streams.fetch(at, i);
  const float weight = weight_of_lane(p.problem.gating);
  float totals[kEarlySums] = {};
  add_bands(p.projection.sums, at.batch, totals);
  const Collapse collapse(p.problem, weights_of_warp(weight), totals);
  store_chunk<Source>({p.problem.x, at},
                      collapse([&](int i) { return streams.unpack(fetched[i]); }));
}

// With few tokens, a miss on these would hold up everything else.
GK_DEVICE void prefetch_row(const Matrix& row) {
  const int64_t bytes = threadIdx.x * row.col_stride * size_of(row.type);
  if (threadIdx.x < row.cols) ptx::prefetch_to_l2(static_cast<const char*>(row.data) + bytes);
}

template <class Source>
__global__ void __launch_bounds__(kTokenThreads)
    finish_tokens(const __grid_constant__ FinishParams p) {
  ptx::admit_successor();
  if (blockIdx.x == 0) prefetch_row(p.problem.gating.base), prefetch_row(p.problem.gating.scale);
  ptx::wait_for_predecessor();
  if (blockIdx.x < p.gate_blocks) return make_gates(p);
  const uint32_t block = blockIdx.x - p.gate_blocks;
  // From the last token down, since L2 still holds those that the projection read last.
  Place at{p.problem.streams.batches - 1 - p.spans.quotient(block), 0,
           int64_t{p.spans.remainder(block)} * kTokenCols + threadIdx.x * kChunk};
#pragma unroll 1
  for (const int64_t first = first_token_left(p, at); at.batch >= first; at.batch -= p.stride)
    collapse<Source>(p, at);
}

}  // namespace

void mhc_pre(const PreProblem& problem, Call& call) {
  const Projection projection = project(problem, call);
  const Progress& progress = projection.progress;
  const int64_t tokens = problem.streams.batches;
  // Where usually nothing is left, few blocks find that out sooner.
  const int64_t stride = progress.turns ? kTurnsAtOnce * progress.period : tokens;
  const int64_t spans = ceil_div<int64_t>(problem.streams.cols, kTokenCols);
  const int64_t gate_blocks = ceil_div<int64_t>(tokens, kGateTokens);
  const uint32_t blocks = grid_of(gate_blocks + smaller(stride, tokens) * spans);
  const FinishParams params{problem, projection, uint32_t(gate_blocks), uint32_t(stride),
                            Divisor(larger<int64_t>(spans, 1))};
  with_common_source(
      [&]<class Source>(Source) {
        launch_kernel(finish_tokens<Source>, {blocks, kTokenThreads}, params, call);
      },
      problem.streams, problem.x);
}

}  // namespace gk::cuda
