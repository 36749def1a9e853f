// A row of words, shared by the blocks of one cluster. Before Hopper that is one block.
#pragma once

#include <cooperative_groups.h>

#include "device/collective.cuh"
#include "device/convert.cuh"
#include "ops/sampling/problem.h"

namespace gk::cuda {

inline constexpr int kRowThreads = 1024;

struct Team {
#if __CUDA_ARCH__ >= 900
  using Cluster = cooperative_groups::cluster_group;

  GK_DEVICE static int size() { return Cluster::num_blocks(); }
  GK_DEVICE static int rank() { return Cluster::block_rank(); }
  GK_DEVICE static void sync() { Cluster::sync(); }
  GK_DEVICE static uint64_t read(uint64_t& own, int rank) {
    return *Cluster::map_shared_rank(&own, rank);
  }
#else
  GK_DEVICE static int size() { return 1; }
  GK_DEVICE static int rank() { return 0; }
  GK_DEVICE static void sync() { __syncthreads(); }
  GK_DEVICE static uint64_t read(uint64_t& own, int) { return own; }
#endif
};

template <class Combine>
GK_DEVICE uint64_t scan_lanes(uint64_t value, Combine combine) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const uint64_t other = __shfl_up_sync(kAllLanes, value, distance);
    if (threadIdx.x % 32 >= distance) value = combine(value, other);
  }
  return value;
}

struct Scanned {
  uint64_t before_warp, of_warp, total;
};

// Over all threads of the team, where 0 changes nothing. Each use in a kernel has its own number,
// and the team must `sync` once more before it ends.
template <int kUse, class Combine>
GK_DEVICE Scanned scan_team(uint64_t value, Combine combine) {
  __shared__ uint64_t of_warps[kRowThreads / 32], of_block;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const auto before = [](uint64_t scanned, int place) {
    const uint64_t last = __shfl_sync(kAllLanes, scanned, place - 1);
    return place > 0 ? last : 0;
  };
  const uint64_t of_warp = before(scan_lanes(value, combine), 32);
  if (lane == 0) of_warps[warp] = of_warp;
  __syncthreads();
  const uint64_t warps = scan_lanes(of_warps[lane], combine);
  if (threadIdx.x == 31) of_block = warps;
  Team::sync();
  const uint64_t blocks = scan_lanes(lane < Team::size() ? Team::read(of_block, lane) : 0, combine);
  return {combine(before(blocks, Team::rank()), before(warps, warp)), of_warp, before(blocks, 32)};
}

// Each warp has a run of words, and its lanes take them in turn.
struct Run {
  int first, end;

  GK_DEVICE explicit Run(int words) {
    const int each = round_up<uint32_t>(ceil_div<uint32_t>(words, Team::size() * 32), 32);
    first = (Team::rank() * 32 + threadIdx.x / 32) * each + threadIdx.x % 32;
    end = smaller<int>(first - threadIdx.x % 32 + each, words);
  }

  // Calls `visit(word, value)` until that returns true. The lanes stay together, so some words lie
  // past the end: those have the value NaN.
  template <int kBatch, class Load, class Visit>
  GK_DEVICE void until(Load load, Visit visit) const {
    const int lane = threadIdx.x % 32;
#pragma unroll 1
    for (int word = first; word - lane < end; word += 32 * kBatch) {
      float values[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) values[i] = load(smaller(word + 32 * i, end - 1));
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (visit(word + 32 * i, word + 32 * i < end ? values[i] : NAN)) return;
      }
    }
  }

  template <class Load, class Visit>
  GK_DEVICE void each(Load load, Visit visit) const {
    until<10>(load, [&](int word, float value) { return visit(word, value), false; });
  }
};

// Calls `tell(word)` in one thread, unless no word has mass. Returns the total mass. A thread that
// knows its words to have none may say that it `has_none`.
template <int kUse, class Load, class Measure, class Tell>
GK_DEVICE Mass draw(const Run& run, int64_t random, bool has_none, Load load, Measure mass_of,
                    Tell tell) {
  const auto plus = [](Mass a, Mass b) { return a + b; };
  Mass own = 0;
  if (!has_none) run.each(load, [&](int, float value) { own += mass_of(value); });
  const auto [before, of_warp, total] = scan_team<kUse>(own, plus);
  const Mass point = drawn_point(random, total);
  if (point <= before || point > before + of_warp) return total;
  Mass missing = point - before;
  run.until<10>(load, [&](int word, float value) {
    const Mass mass = mass_of(value);
    // Thirty-two masses of 41 bits add up within 32 bits if they are split like this.
    const Mass sum = (Mass{__reduce_add_sync(kAllLanes, uint32_t(mass >> 20))} << 20) +
                     __reduce_add_sync(kAllLanes, uint32_t(mass & 0xfffff));
    if (sum < missing) return missing -= sum, false;
    const Mass so_far = scan_lanes(mass, plus);
    if (so_far >= missing && so_far - mass < missing) tell(word);
    return true;
  });
  return total;
}

}  // namespace gk::cuda
