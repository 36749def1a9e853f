// Reductions and scans over a warp or a block. Every thread of it takes part, in whole warps.
#pragma once

#include "core/common.h"

namespace gk::cuda {

inline constexpr uint32_t kAllLanes = 0xffffffffu;

struct Sum {
  GK_DEVICE int operator()(int a, int b) const { return a + b; }
};

struct Max {
  GK_DEVICE int operator()(int a, int b) const { return larger(a, b); }
};

// Combines the values up to and including this lane's.
template <class Combine>
GK_DEVICE int warp_scan(int value, Combine combine) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int other = __shfl_up_sync(kAllLanes, value, distance);
    if (threadIdx.x % 32 >= distance) value = combine(value, other);
  }
  return value;
}

// A scan of values that are not negative, which goes on from one call to the next.
template <int kThreads, class Combine>
struct BlockScan {
  int total = 0;

  // Combines everything before this thread's value.
  GK_DEVICE int before(int value) {
    __shared__ int warp_totals[kThreads / 32];
    const Combine combine;
    const int inclusive = warp_scan(value, combine);
    const int in_warp = __shfl_up_sync(kAllLanes, inclusive, 1);
    if (threadIdx.x % 32 == 31) warp_totals[threadIdx.x / 32] = inclusive;
    __syncthreads();
    int result = 0;
#pragma unroll
    for (int warp = 0; warp < kThreads / 32; ++warp) {
      if (warp == threadIdx.x / 32) result = total;
      total = combine(total, warp_totals[warp]);
    }
    __syncthreads();
    return threadIdx.x % 32 == 0 ? result : combine(result, in_warp);
  }
};

// At most once per kernel, since nothing guards its shared memory against a second use.
GK_DEVICE uint32_t block_max(uint32_t value) {
  __shared__ uint32_t warp_maxima[32];
  const unsigned lane = threadIdx.x % 32;
  value = __reduce_max_sync(kAllLanes, value);
  if (lane == 0) warp_maxima[threadIdx.x / 32] = value;
  __syncthreads();
  return __reduce_max_sync(kAllLanes, lane < blockDim.x / 32 ? warp_maxima[lane] : 0u);
}

}  // namespace gk::cuda
