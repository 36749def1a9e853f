#include "device/runtime.h"
#include "ops/moe/cuda/counted_order.cuh"
#include "ptx/grid.cuh"

namespace gk::cuda {
namespace {

constexpr int kLoads = 8;
constexpr int kSweep = 32 * kLoads;
constexpr int kScanThreads = 256;

// A block of one warp per run.
__global__ void __launch_bounds__(32) rank_within_runs(const CountedOrder p) {
  extern __shared__ int counts[];
  ptx::admit_successor();
  const int lane = threadIdx.x, run = blockIdx.x, experts = p.slots.experts;
  for (int expert = lane; expert < experts; expert += 32) counts[expert] = 0;
  __syncwarp();
  ptx::wait_for_predecessor();

  const int end = smaller((run + 1) * p.run_length, p.slots.count);
  for (int first = run * p.run_length; first < end; first += kSweep) {
    int named[kLoads];
    p.slots.load(first + lane, 32, named);
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int slot = first + i * 32 + lane, expert = named[i];
      const uint32_t peers = __match_any_sync(kAllLanes, expert);
      const int rank =
          expert == kNoExpert ? 0 : counts[expert] + __popc(peers & ((1u << lane) - 1));
      __syncwarp();
      if (expert != kNoExpert && peers >> lane == 1) counts[expert] = rank + 1;  // the last peer
      __syncwarp();
      if (slot < end) p.ranks[slot] = rank;
    }
  }

  int lower = 0;
  for (int first = 0; first < experts; first += 32) {
    const int expert = first + lane;
    const int up_to_here = lower + warp_scan(expert < experts ? counts[expert] : 0, Sum{});
    if (expert < experts) p.run_ends[expert * p.runs + run] = up_to_here;
    lower = __shfl_sync(kAllLanes, up_to_here, 31);
  }
}

// A block per expert.
__global__ void __launch_bounds__(kScanThreads) place_runs(const CountedOrder p) {
  ptx::admit_successor();
  const int expert = blockIdx.x;
  const auto lower_in = [&](int run) {
    return expert == 0 ? 0 : p.run_ends[(expert - 1) * p.runs + run];
  };
  ptx::wait_for_predecessor();

  int lower = 0;
  for (int run = threadIdx.x; run < p.runs; run += kScanThreads) lower += lower_in(run);
  BlockScan<kScanThreads, Sum> rows;
  rows.before(lower);  // the expert's rows come after those of all lower experts
  for (int first = 0; first < p.runs; first += kScanThreads) {
    const int run = first + threadIdx.x, entry = expert * p.runs + run;
    const int start = rows.before(run < p.runs ? p.run_ends[entry] - lower_in(run) : 0);
    if (run < p.runs) p.run_starts[entry] = start;
  }
  if (threadIdx.x == 0) p.ends[expert] = rows.total;
}

}  // namespace

CountedOrder count_slots(const Slots& slots, Call& call) {
  const auto take = [&](int count) {
    return static_cast<int32_t*>(call.take(count * sizeof(int32_t)));
  };
  const int run_length = round_up(slots.experts, kSweep), runs = ceil_div(slots.count, run_length);
  const CountedOrder order = {.slots = slots,
                              .run_length = run_length,
                              .runs = runs,
                              .by_run_length = Divisor(run_length),
                              .ranks = take(slots.count),
                              .run_ends = take(slots.experts * runs),
                              .run_starts = take(slots.experts * runs),
                              .ends = take(slots.experts)};
  launch_kernel(rank_within_runs, {dim3(runs), 32, slots.experts * sizeof(int)}, order, call);
  launch_kernel(place_runs, {dim3(slots.experts), kScanThreads}, order, call);
  return order;
}

}  // namespace gk::cuda
