// A row of words, shared by the blocks of one cluster. On other GPUs than Hopper, by one block.
#pragma once

#include <cooperative_groups.h>

#include "device/chunk.cuh"
#include "device/collective.cuh"
#include "ops/sampling/problem.h"

namespace gk::cuda {

inline constexpr int kRowThreads = 1024;

struct Team {
#if __CUDA_ARCH__ == 900
  using Cluster = cooperative_groups::cluster_group;

  GK_DEVICE static int size() { return Cluster::num_blocks(); }
  GK_DEVICE static int rank() { return Cluster::block_rank(); }
  GK_DEVICE static void sync() { Cluster::sync(); }
  template <class Shared>
  GK_DEVICE static Shared& of_rank(Shared& own, int rank) {
    return *Cluster::map_shared_rank(&own, rank);
  }
#else
  GK_DEVICE static int size() { return 1; }
  GK_DEVICE static int rank() { return 0; }
  GK_DEVICE static void sync() { __syncthreads(); }
  template <class Shared>
  GK_DEVICE static Shared& of_rank(Shared& own, int) {
    return own;
  }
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
  const uint64_t blocks =
      scan_lanes(lane < Team::size() ? Team::of_rank(of_block, lane) : 0, combine);
  return {combine(before(blocks, Team::rank()), before(warps, warp)), of_warp, before(blocks, 32)};
}

// These two load a chunk of a row in two steps. Words from `end` on become NaN.
template <DType kType>
struct WholeWords {
  static constexpr int kBatch = kType == DType::f32 ? 3 : 5;
  using Packed = PackedChunk<size_of(kType)>;

  const void* row;

  GK_DEVICE Packed fetch(int word, int end) const {
    Packed fetched;
#pragma unroll
    for (uint32_t& bits : fetched.words) bits = 0x7fff7fff;
    if (word < end) fetched = static_cast<const Packed*>(row)[uint32_t(word) / kChunk];
    return fetched;
  }
  GK_DEVICE Chunk unpack(const Packed& fetched) const { return fetched.unpack(kType); }
};

template <class ValueAt>
struct SingleWords {
  static constexpr int kBatch = 1;

  ValueAt value_at;

  GK_DEVICE Chunk fetch(int word, int end) const {
    Chunk chunk;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      const float value = value_at(smaller(word + i, end - 1));
      chunk.values[i] = word + i < end ? value : NAN;
    }
    return chunk;
  }
  GK_DEVICE Chunk unpack(const Chunk& chunk) const { return chunk; }
};

// Each warp has a run of words, and its lanes take the chunks in turn.
struct Run {
  static constexpr int kStep = 32 * kChunk;

  int first, end;  // the former is this lane's

  GK_DEVICE explicit Run(int words) {
    const int each = round_up<uint32_t>(ceil_div<uint32_t>(words, Team::size() * 32), kChunk);
    const int begin = (Team::rank() * 32 + threadIdx.x / 32) * each;
    first = begin + threadIdx.x % 32 * kChunk;
    end = smaller(begin + each, words);
  }

  // Calls `visit(word, chunk)` until that returns true. The lanes stay together.
  template <class Load, class Visit>
  GK_DEVICE void until(const Load& load, Visit visit) const {
    const int own_end = end + threadIdx.x % 32 * kChunk;
#pragma unroll 1
    for (int word = first; word < own_end; word += kStep * Load::kBatch) {
      decltype(load.fetch(0, 0)) fetched[Load::kBatch];
#pragma unroll
      for (int i = 0; i < Load::kBatch; ++i) fetched[i] = load.fetch(word + kStep * i, end);
#pragma unroll
      for (int i = 0; i < Load::kBatch; ++i) {
        if (word + kStep * i >= own_end || visit(word + kStep * i, load.unpack(fetched[i]))) return;
      }
    }
  }

  template <class Load, class Visit>
  GK_DEVICE void each(const Load& load, Visit visit) const {
    until(load, [&](int, const Chunk& chunk) {
#pragma unroll
      for (const float value : chunk.values) visit(value);
      return false;
    });
  }
};

// Calls `tell(word)` in one thread, unless no word has mass. Returns the total mass. A thread that
// knows its words to have none may say that it `has_none`.
template <int kUse, class Load, class Measure, class Tell>
GK_DEVICE Mass draw(const Run& run, int64_t random, bool has_none, const Load& load,
                    Measure mass_of, Tell tell) {
  const auto plus = [](Mass a, Mass b) { return a + b; };
  Mass own = 0;
  if (!has_none) run.each(load, [&](float value) { own += mass_of(value); });
  const auto [before, of_warp, total] = scan_team<kUse>(own, plus);
  const Mass point = drawn_point(random, total);
  if (point <= before || point > before + of_warp) return total;
  Mass missing = point - before;
  run.until(load, [&](int word, const Chunk& chunk) {
    Mass mass = 0;
#pragma unroll
    for (const float value : chunk.values) mass += mass_of(value);
    // Thirty-two masses of 44 bits add up within 32 bits if they are split like this.
    const Mass sum = (Mass{__reduce_add_sync(kAllLanes, uint32_t(mass >> 22))} << 22) +
                     __reduce_add_sync(kAllLanes, uint32_t(mass & 0x3fffff));
    if (sum < missing) return missing -= sum, false;
    Mass so_far = scan_lanes(mass, plus) - mass;
    const bool is_here = so_far < missing && missing <= so_far + mass;
#pragma unroll
    for (const float value : chunk.values) word += (so_far += mass_of(value)) < missing;
    if (is_here) tell(word);
    return true;
  });
  return total;
}

}  // namespace gk::cuda
