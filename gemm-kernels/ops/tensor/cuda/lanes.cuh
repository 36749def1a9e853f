// Merges the states of a group's lanes, in an order that the tiling alone decides.
#pragma once

#include "device/collective.cuh"
#include "ops/tensor/cuda/quad.cuh"

namespace gk::cuda::toolkit {

template <class State>
GK_DEVICE State state_of_lane(const State& own, int distance) {
  struct Words {
    uint32_t of[sizeof(State) / 4];
  };
  Words words = same_bytes<Words>(own);
#pragma unroll
  for (uint32_t& word : words.of) word = __shfl_xor_sync(kAllLanes, word, distance);
  return same_bytes<State>(words);
}

template <class State>
struct Merged {
  State before, total;  // of the earlier lanes; of all, with the same bits in each
};

// Every thread of the block takes part.
template <class Job, class State>
GK_DEVICE Merged<State> merge_lanes(const Job& job, const Tiling& tiling, State own) {
  // A group's lanes are the threads whose numbers differ only in the bits from `low` up to `high`.
  const int low = tiling.along ? 1 : kBlockThreads >> tiling.lane_shift;
  const int high = low << tiling.lane_shift, thread = threadIdx.x;
  Merged<State> merged{job.start(), own};
#pragma unroll 1
  for (int distance = low; distance < smaller(high, 32); distance *= 2) {
    const State other = state_of_lane(merged.total, distance);
    const bool is_later = thread & distance;
    const State first = is_later ? other : merged.total, second = is_later ? merged.total : other;
    if (is_later) merged.before = job.merge(other, merged.before);
    merged.total = job.merge(first, second);
  }
  const int step = larger(low, 32);
  if (step >= high) return merged;

  __shared__ State totals[kBlockThreads];
  __syncthreads();
  totals[thread] = merged.total;
  __syncthreads();
  merged.total = job.start();
  State earlier_warps = merged.total;
#pragma unroll 1
  for (int other = thread & ~(high - step), left = high; left > 0; other += step, left -= step) {
    if (other == thread) earlier_warps = merged.total;
    merged.total = job.merge(merged.total, totals[other]);
  }
  merged.before = job.merge(earlier_warps, merged.before);
  return merged;
}

}  // namespace gk::cuda::toolkit
