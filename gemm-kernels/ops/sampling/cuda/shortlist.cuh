// For a small top-k. The kth largest of the threads' own largest logits leaves little more than k
// words, which one block then compares with each other.
#pragma once

#include "ops/sampling/cuda/threshold.cuh"

namespace gk::cuda {

class Shortlist {
 public:
  static constexpr int kMostTopK = 128;

  // The team must meet before `gather`.
  GK_DEVICE Shortlist() {
    if (threadIdx.x == 0) memory().count = 0;
  }

  // Lists the words from `least` up, in the team's first block. False if there are too many.
  template <class Load>
  GK_DEVICE bool gather(const Logits<Load>& logits, float least) const {
    Memory& first = Team::of_rank(memory(), 0);
    const int lane = threadIdx.x % 32;
    uint32_t holders = __ballot_sync(kAllLanes, logits.own_largest >= least);
    if (__popc(holders) > kMostHolders) atomicAdd(&first.count, kCapacity + 1), holders = 0;
    for (; holders != 0; holders &= holders - 1) {  // the lanes share out each holder's chunks
      const int begin = logits.run.first + (__ffs(holders) - 1 - lane) * kChunk;
      for (int word = begin + lane * Run::kStep; word < logits.run.end; word += 32 * Run::kStep) {
        const Chunk chunk = logits.load.unpack(logits.load.fetch(word, logits.run.end));
#pragma unroll
        for (int i = 0; i < kChunk; ++i) {
          if (!(chunk.values[i] >= least)) continue;
          const uint32_t place = atomicAdd(&first.count, 1);
          if (place < kCapacity) first.words[place] = {chunk.values[i], word + i};
        }
      }
    }
    Team::sync();
    return first.count <= kCapacity;
  }

  // By the first block. Calls `tell(word)` in one thread.
  template <class Tell>
  GK_DEVICE void draw(const Filter& filter, const Masses& masses, int64_t random, Tell tell) const {
    Word* words = memory().words;
    const int count = memory().count;
    const bool has_word = threadIdx.x < count;
    Word own = words[has_word ? threadIdx.x : 0];
    Mass part, total;
    const auto add_up = [&](auto is_in_part) {
      if (has_word) words[threadIdx.x].mass = own.mass;
      __syncthreads();
      part = total = 0;
#pragma unroll 4
      for (int i = 0; i < (has_word ? count : 0); ++i) {
        const Word other = words[i];
        total += other.mass, part += is_in_part(other) ? other.mass : 0;
      }
      __syncthreads();
    };
    const auto is_above = [&](const Word& other) { return other.logit > own.logit; };
    own.mass = 1;
    add_up(is_above);
    own.mass = part < Mass(filter.top_k) ? masses.of(own.logit) : 0;
    if (filter.has_top_p()) {
      add_up(is_above);
      if (part >= filter.nucleus(total)) own.mass = 0;
    }
    if (own.mass < mass_of(filter.min_p)) own.mass = 0;
    add_up([&](const Word& other) { return other.index < own.index; });
    const Mass point = drawn_point(random, total);
    if (has_word && part < point && point <= part + own.mass) tell(own.index);
  }

 private:
  static constexpr uint32_t kCapacity = 256;
  static constexpr int kMostHolders = 16;  // in a warp; more would be slower than a whole pass

  struct alignas(16) Word {
    float logit;
    int index;
    Mass mass;
  };

  struct Memory {
    Word words[kCapacity];
    uint32_t count;
  };

  GK_DEVICE static Memory& memory() {
    __shared__ Memory memory;
    return memory;
  }
};

}  // namespace gk::cuda
