// Finds a threshold among a row's words without sorting them: four bits of it in each pass.
#pragma once

#include "device/collective.cuh"
#include "ops/sampling/problem.h"

namespace gk::cuda {

inline constexpr int kSelectThreads = 512, kDigitBits = 4, kDigits = 1 << kDigitBits;

// Adds up each digit's mass over the block. The result holds until the next call.
GK_DEVICE const Mass* over_the_block(const Mass (&own)[kDigits]) {
  __shared__ Mass of_warps[kSelectThreads / 32][kDigits], totals[kDigits];
#pragma unroll
  for (int digit = 0; digit < kDigits; ++digit) {
    Mass sum = own[digit];
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2)
      sum += __shfl_xor_sync(kAllLanes, sum, distance);
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32][digit] = sum;
  }
  __syncthreads();
  if (threadIdx.x < kDigits) {
    Mass sum = 0;
    for (const auto& of_warp : of_warps) sum += of_warp[threadIdx.x];
    totals[threadIdx.x] = sum;
  }
  __syncthreads();
  return totals;
}

struct Selected {
  uint32_t key;
  Mass total;  // of all words
};

// The largest key at which the words from that key up have `wanted(total)` of mass, which is at
// most the total. Keys have `bits` bits. The whole block calls it, and all get the result.
template <class Key, class Measure, class Wanted>
GK_DEVICE Selected select(int words, int bits, Key key_of, Measure mass_at, Wanted wanted) {
  Selected found{0, 0};
  Mass missing = 0;
  const int first_shift = round_up(bits, kDigitBits) - kDigitBits;
#pragma unroll 1
  for (int shift = first_shift; shift >= 0; shift -= kDigitBits) {
    Mass own[kDigits] = {};
    for (int word = threadIdx.x; word < words; word += kSelectThreads) {
      const uint32_t digit = (key_of(word) ^ found.key) >> shift;
      if (digit >= kDigits) continue;  // an earlier digit differs
      const Mass mass = mass_at(word);
#pragma unroll
      for (uint32_t each = 0; each < kDigits; ++each) own[each] += each == digit ? mass : 0;
    }
    const Mass* totals = over_the_block(own);
    if (shift == first_shift) {
      for (int digit = 0; digit < kDigits; ++digit) found.total += totals[digit];
      missing = wanted(found.total);
    }
    uint32_t digit = kDigits - 1;
    for (; digit > 0 && totals[digit] < missing; --digit) missing -= totals[digit];
    found.key |= digit << shift;
  }
  return found;
}

// The first word at which the running sum of masses reaches `wanted(total)`; 0 if none has any.
template <class Measure, class Wanted>
GK_DEVICE Selected first_to_reach(int words, Measure mass_at, Wanted wanted) {
  const auto from_the_end = [=](uint32_t word) { return words - 1 - word; };
  const auto [key, total] = select(words, 32 - __clz(words), from_the_end, mass_at, wanted);
  return {total == 0 ? 0 : from_the_end(key), total};
}

template <class Measure>
GK_DEVICE Selected draw(int words, int64_t random, Measure mass_at) {
  return first_to_reach(words, mass_at, [=](Mass total) { return drawn_point(random, total); });
}

}  // namespace gk::cuda
