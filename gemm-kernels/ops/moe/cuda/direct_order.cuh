// The order of a few slots. Each block works out its own part from all the ids, which saves the
// launches of a sort.
#pragma once

#include "device/groups.cuh"
#include "ops/moe/cuda/slots.cuh"
#include "ops/moe/cuda/steps.h"
#include "ptx/grid.cuh"

namespace gk::cuda {

// Both device functions take a whole block of kTableThreads, with `shared_bytes` of dynamic memory.
struct DirectOrder {
  static constexpr int kMaxSlots = 4096;
  static constexpr int kLoads = 4;
  static constexpr int kSweep = kLoads * kTableThreads;

  Slots slots;

  // Whether the repeated counting costs less than the sort's two launches, by instruction count.
  bool pays_for(int64_t blocks) const {
    return slots.count <= kMaxSlots && 1.0 * blocks * slots.count * (8 + slots.top_k) <= 2.7e7;
  }

  size_t shared_bytes() const {
    return larger(round_up(slots.count, kSweep), slots.experts) * sizeof(int);
  }

  // A slot's position is the number of slots with a smaller key.
  GK_DEVICE void find_positions(int first_slot, int* positions) const {
    constexpr int kLast = INT32_MAX;
    int* keys = shared_memory();
    for_each_slot([&](int slot, int expert) {
      keys[slot] = expert == kNoExpert ? kLast : expert * kMaxSlots + slot;
    });
    __syncthreads();
#pragma unroll 1
    for (int choice = threadIdx.x / 32; choice < slots.top_k; choice += kTableThreads / 32) {
      const int key = keys[first_slot + choice];
      int earlier = 0;
#pragma unroll 2
      for (int i = threadIdx.x % 32; i * 4 < slots.count; i += 32) {
        const int4 other = reinterpret_cast<const int4*>(keys)[i];
        earlier += (other.x < key) + (other.y < key) + (other.z < key) + (other.w < key);
      }
      earlier = __reduce_add_sync(kAllLanes, earlier);
      if (threadIdx.x % 32 == 0) positions[choice] = key == kLast ? kNowhere : earlier;
    }
  }

  // Waits for the predecessor itself.
  GK_DEVICE void write_table(const TileTable& table) const {
    int* counts = shared_memory();
#pragma unroll 1
    for (int expert = threadIdx.x; expert < slots.experts; expert += kTableThreads)
      counts[expert] = 0;
    __syncthreads();
    ptx::wait_for_predecessor();
    for_each_slot([&](int, int expert) {
      if (expert != kNoExpert) atomicAdd(counts + expert, 1);
    });
    __syncthreads();
    BlockScan<kTableThreads, Sum> rows;
    write_tile_table(table, slots.experts, [&](int expert) {
      const int count = expert < slots.experts ? counts[expert] : 0;
      return RowSpan{rows.before(count), count};
    });
  }

 private:
  GK_DEVICE static int* shared_memory() {
    extern __shared__ int4 dynamic_memory[];
    return reinterpret_cast<int*>(dynamic_memory);
  }

  template <int kCount, class Visit>
  GK_DEVICE void sweep(int first, Visit visit) const {
    int experts[kCount];
    slots.load(first, kTableThreads, experts);
#pragma unroll
    for (int i = 0; i < kCount; ++i) visit(first + i * kTableThreads, experts[i]);
  }

  // Runs on past the last slot, to the end of a sweep.
  template <class Visit>
  GK_DEVICE void for_each_slot(Visit visit) const {
    if (slots.count <= kTableThreads) return sweep<1>(threadIdx.x, visit);
#pragma unroll 1
    for (int first = 0; first < slots.count; first += kSweep)
      sweep<kLoads>(first + threadIdx.x, visit);
  }
};

}  // namespace gk::cuda
