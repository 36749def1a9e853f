// What the kernels of `mhc_pre` share. A band is the same 512 bytes of each of a token's streams.
// Bands depend on D and the type alone, so a token's bits do not depend on the other tokens.
#pragma once

#include "ops/mhc/cuda/tokens.cuh"

namespace gk::cuda {

inline constexpr int kBandBytes = 512;
// A crew, which is half a warp, adds up one token's sums over the bands.
inline constexpr int kCrew = 16;
// The squares and the mixes that the collapse needs, and the other mixes.
inline constexpr int kEarlySums = 1 + kStreams, kLateSums = kSaved - kEarlySums;

GK_DEVICE int crew_lane() { return threadIdx.x % kCrew; }

// Each token's squares, then its 24 products, over each band.
struct BandSums {
  float* early;  // [T, 5, bands], for every band to read
  float* late;   // [bands, T, 20]
  int64_t tokens, bands;

  GK_DEVICE float* at(int64_t token, int64_t band, int sum) const {
    if (sum < kEarlySums) return early + (token * kEarlySums + sum) * bands + band;
    return late + (band * tokens + token) * kLateSums + (sum - kEarlySums);
  }
};

// How far the projection came with the collapse. It goes through `period` tokens in a turn, and a
// warp has two of those.
struct Progress {
  uint32_t* turns;  // [bands, period / 2]; null if it collapses nothing
  uint32_t period;

  GK_DEVICE uint32_t& of(int64_t band, uint32_t token_in_turn) const {
    return turns[(band * period + token_in_turn) / 2];
  }
};

struct Projection {
  BandSums sums;
  Progress progress;
};

// The one pass over the streams.
Projection project(const PreProblem& problem, Call& call);

// A lane starts with the total of every 16th band from its own on, added in order.
template <int kCount>
GK_DEVICE void sum_over_crew(float (&values)[kCount]) {
#pragma unroll
  for (int distance = kCrew / 2; distance > 0; distance /= 2) {
#pragma unroll
    for (float& value : values) value += __shfl_xor_sync(kAllLanes, value, distance);
  }
}

// Either kernel may collapse a token, and this gives both the same bits.
class Collapse {
 public:
  GK_DEVICE Collapse(const PreProblem& p, const GateWeights& weights,
                     const float (&totals)[kEarlySums]) {
    const float factor = norm_factor(totals[0], p.streams.cols, p.norm_eps);
#pragma unroll
    for (int i = 0; i < kStreams; ++i)
      gates_[i] = pre_gate(weights.logit(i, totals[1 + i] * factor), p.gating.eps);
  }

  template <class ChunkOfStream>
  GK_DEVICE Chunk operator()(ChunkOfStream chunk_of_stream) const {
    Chunk x = {};
#pragma unroll
    for (int i = 0; i < kStreams; ++i) add_multiple(x, gates_[i], chunk_of_stream(i));
    return x;
  }

 private:
  float gates_[kStreams];
};

}  // namespace gk::cuda
