// Finds the smallest logit that top-k or top-p keeps, without a sort. The first histogram has bins
// of equal width below the largest logit, and further ones narrow one of those down to a single
// value.
#pragma once

#include <cub/block/block_scan.cuh>

#include "device/facts.h"
#include "ops/sampling/cuda/row.cuh"

namespace gk::cuda {

// Integers that order as the logits do.
GK_DEVICE uint32_t key_of(float logit) { return bits_of(logit) ^ (logit < 0.0f ? ~0u : 1u << 31); }
GK_DEVICE float logit_of(uint32_t key) { return float_of(key ^ (key >> 31 ? 1u << 31 : ~0u)); }

class Histogram {
 public:
  static constexpr int kBits = 10, kBins = 1 << kBits;
  static_assert(kBins == kRowThreads);

  struct Found {
    int bin;  // -1 if all bins together hold too little
    Mass missing;
  };

  // The block must meet a barrier before the first `add`.
  GK_DEVICE Histogram() { bin(threadIdx.x) = 0; }

  // Shared memory adds only 32 bits at a time.
  GK_DEVICE void add(int index, Mass mass) const {
    uint32_t* halves = reinterpret_cast<uint32_t*>(&bin(index));
    const uint32_t low = mass, high = (mass >> 32) + (atomicAdd(halves, low) + low < low);
    if (high > 0) atomicAdd(halves + 1, high);
  }
  GK_DEVICE void count(int index) const { atomicAdd(reinterpret_cast<uint32_t*>(&bin(index)), 1); }

  // The first bin at which the team's running sum reaches `wanted(total)`, and how much of that the
  // bin gives. Starts a new histogram, in other memory: the other blocks may still read this one.
  template <class Wanted>
  GK_DEVICE Found find(Wanted wanted) {
    using Scan = cub::BlockScan<Mass, kRowThreads, cub::BLOCK_SCAN_WARP_SCANS>;
    __shared__ Scan::TempStorage scratch;
    __shared__ Found found;
    Team::sync();
    Mass own = 0, before, total;
#pragma unroll
    for (int rank = 0; rank < kMaxCluster; ++rank)
      own += rank < Team::size() ? Team::of_rank(bin(threadIdx.x), rank) : 0;
    turn_ ^= 1;
    bin(threadIdx.x) = 0;
    Scan(scratch).ExclusiveSum(own, before, total);
    const Mass point = wanted(total);
    if (before < point && point <= before + own) found = {int(threadIdx.x), point - before};
    __syncthreads();
    return point > 0 && point <= total ? found : Found{-1, 0};
  }

 private:
  GK_DEVICE Mass& bin(int index) const {
    __shared__ Mass bins[2][kBins];
    return bins[turn_][index];
  }

  int turn_ = 0;
};

// What the threads of a team know of their row.
template <class Load>
struct Logits {
  static constexpr float kBinsPerOctave = 24.0f;  // so the last bin lies below all that have mass

  Run run;
  Load load;
  Masses masses;
  float own_largest;
  int spare_bits;  // no two values of the logits' type differ only in these

  // NaN, and what has no mass, lie outside the histogram.
  GK_DEVICE float depth(float logit) const { return masses.octaves(logit) * -kBinsPerOctave; }

  // The smallest key whose depth is below `limit`, by a search that 32 lanes share.
  GK_DEVICE uint32_t first_key_above(float limit) const {
    uint32_t low = key_of(-INFINITY), high = key_of(masses.largest) + 1;
    while (low < high) {
      const uint32_t step = ceil_div(high - low, 32u);
      const uint64_t own = low + uint64_t{step} * (threadIdx.x % 32);
      const int deeper =
          __popc(__ballot_sync(kAllLanes, own < high && !(depth(logit_of(own)) < limit)));
      if (deeper == 0) return low;
      high = smaller<uint64_t>(high, low + uint64_t{step} * deeper);
      low += step * (deeper - 1) + 1;
    }
    return low;
  }

  // A logit that at least `count` words reach, from the threads' largest alone.
  GK_DEVICE float lower_bound(Histogram& histogram, int count) const {
    if (depth(own_largest) < Histogram::kBins) histogram.count(int(depth(own_largest)));
    const int bin = histogram.find([&](Mass) { return Mass(count); }).bin;
    return logit_of(first_key_above(bin < 0 ? Histogram::kBins : bin + 1)) + 0.0f;
  }

  // The smallest logit such that those from it up, and from `least` up, have `wanted(total)`. That
  // counts words or, `by_mass`, their masses.
  template <class Wanted>
  GK_DEVICE float threshold(Histogram& histogram, float least, bool by_mass, Wanted wanted) const {
    const auto enter = [&](int bin, float logit) {
      by_mass ? histogram.add(bin, masses.of(logit)) : histogram.count(bin);
    };
    if (own_largest >= least) {
      run.each(load, [&](float logit) {
        if (logit >= least && depth(logit) < Histogram::kBins) enter(int(depth(logit)), logit);
      });
    }
    auto [bin, missing] = histogram.find(wanted);
    if (bin < 0) return least;
    uint32_t low = larger(first_key_above(bin + 1), key_of(least)), high = first_key_above(bin) - 1;
    while (low >> spare_bits != high >> spare_bits) {
      // Bins start at multiples of their width, so that none splits a value's spare bits.
      int shift = larger(32 - __clz(high - low) - Histogram::kBits, spare_bits);
      shift += (high >> shift) - (low >> shift) >= Histogram::kBins;
      if (key_of(own_largest) >= low) {
        run.each(load, [&](float logit) {
          const uint32_t key = key_of(logit + 0.0f);
          if (key - low <= high - low) enter((high >> shift) - (key >> shift), logit);
        });
      }
      const Histogram::Found found = histogram.find([&](Mass) { return missing; });
      const uint32_t start = (high >> shift) - found.bin << shift;
      low = larger(low, start), high = smaller(high, start + ((1u << shift) - 1));
      missing = found.missing;
    }
    return logit_of(low);
  }
};

}  // namespace gk::cuda
