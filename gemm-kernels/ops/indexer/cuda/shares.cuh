// Divides the keys of all groups evenly among the blocks. Each block reads every range for that, so
// no schedule is made beforehand, and none can go stale in a graph.
#pragma once

#include "device/collective.cuh"
#include "ops/indexer/cuda/kernels.h"

namespace gk::cuda::indexer {

// Costs count runs of keys. Loading a group's queries costs about as much as a few of those.
inline constexpr int kRunKeys = 64, kSetUpCost = 4;

struct Group {
  int sequence, first_query, queries;
  int first_key = INT32_MAX, end_key = 0;  // around the ranges of all its queries

  GK_DEVICE Group(const Params& p, int index)
      : sequence(p.by_sequence_groups.quotient(index)),
        first_query((index - sequence * p.sequence_groups) * p.group_queries),
        queries(smaller(p.group_queries, int(p.problem.queries) - first_query)) {
#pragma unroll 1
    for (int i = 0; i < queries; ++i) {
      const KeyRange range = p.problem.range_of(sequence, first_query + i);
      if (range.first >= range.end) continue;
      first_key = smaller(first_key, int(range.first));
      end_key = larger(end_key, int(range.end));
    }
    first_key = smaller(first_key, end_key) / kRunKeys * kRunKeys;
  }

  GK_DEVICE int cost() const { return kSetUpCost + ceil_div(end_key - first_key, kRunKeys); }

  // Keeps the keys between these two costs.
  GK_DEVICE void narrow(int begin, int end) {
    end_key = smaller(end_key, first_key + larger(end - kSetUpCost, 0) * kRunKeys);
    first_key += larger(begin - kSetUpCost, 0) * kRunKeys;
  }
};

// Returns the cost of this block's share. If it has one, `notes.cursor` says where that begins.
GK_DEVICE int64_t find_share(const Params& p, Notes& notes) {
  const int thread = threadIdx.x, lane = thread % 32, each = ceil_div(p.groups, kThreads);
  const int first = thread * each, end = smaller(first + each, p.groups);
  int64_t own = 0;
#pragma unroll 1
  for (int group = first; group < end; ++group) own += Group(p, group).cost();

  int64_t through = own;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int64_t other = __shfl_up_sync(kAllLanes, through, distance);
    if (lane >= distance) through += other;
  }
  if (lane == 31) notes.warp_costs[thread / 32] = through;
  __syncthreads();
  int64_t total = 0, before = through - own;
#pragma unroll
  for (int warp = 0; warp < kThreads / 32; ++warp) {
    if (warp == thread / 32) before += total;
    total += notes.warp_costs[warp];
  }

  const int64_t share = ceil_div<int64_t>(total, gridDim.x), begin = share * blockIdx.x;
  if (before <= begin && begin < before + own) {
    int64_t offset = begin - before;
    int group = first;
#pragma unroll 1
    for (int cost; offset >= (cost = Group(p, group).cost()); ++group) offset -= cost;
    notes.cursor = {group, int(offset)};
  }
  __syncthreads();
  return smaller(share, total - begin);
}

}  // namespace gk::cuda::indexer
