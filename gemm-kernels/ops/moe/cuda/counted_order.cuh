// The order of many slots, by a stable counting sort over runs of slots.
#pragma once

#include "device/groups.cuh"
#include "ops/moe/cuda/slots.cuh"
#include "ops/moe/cuda/steps.h"
#include "ptx/grid.cuh"

namespace gk::cuda {

// `find_positions` and `write_table` take a whole block of kTableThreads.
struct CountedOrder {
  Slots slots;
  int run_length, runs;  // a run has at least a slot per expert, which bounds the tables below
  Divisor by_run_length;
  int32_t* ranks;       // [slots]: the earlier slots of the same run and expert
  int32_t* run_ends;    // [experts, runs]: the run's slots with this expert or a lower one
  int32_t* run_starts;  // [experts, runs]: the position of the run's first slot with this expert
  int32_t* ends;        // [experts]

  size_t shared_bytes() const { return 0; }

  GK_DEVICE int position_of(int slot) const {
    const int rank = ranks[slot];
    int expert[1];
    slots.load(slot, 0, expert);
    if (expert[0] == kNoExpert) return kNowhere;
    return run_starts[expert[0] * runs + by_run_length.quotient(slot)] + rank;
  }

  GK_DEVICE void find_positions(int first_slot, int* positions) const {
#pragma unroll 1
    for (int choice = threadIdx.x; choice < slots.top_k; choice += kTableThreads)
      positions[choice] = position_of(first_slot + choice);
  }

  // Waits for the predecessor itself.
  GK_DEVICE void write_table(const TileTable& table) const {
    ptx::wait_for_predecessor();
    SpansFromEnds spans;
    write_tile_table(table, slots.experts, [&](int expert) {
      return spans.next(expert < slots.experts ? ends[expert] : 0);
    });
  }
};

// Takes the order's memory and launches the two kernels that fill it.
CountedOrder count_slots(const Slots& slots, Call& call);

}  // namespace gk::cuda
