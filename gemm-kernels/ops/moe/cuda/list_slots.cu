// Sorts the slots for a first product that gathers its tokens, so that no token is copied.
#include <algorithm>

#include "device/runtime.h"
#include "ops/moe/cuda/counted_order.cuh"
#include "ptx/grid.cuh"

namespace gk::cuda {
namespace {

struct ListParams {
  CountedOrder order;
  SortedSlots sorted;
  uint32_t table_count;
  TileTable tables[kMaxMoeTables];
};

// The first blocks write a table each. The others take a slot per thread.
__global__ void __launch_bounds__(kTableThreads) write_lists(const __grid_constant__ ListParams p) {
  ptx::admit_successor();
  if (blockIdx.x < p.table_count) return p.order.write_table(p.tables[blockIdx.x]);
  const int slot = (blockIdx.x - p.table_count) * kTableThreads + threadIdx.x;
  ptx::wait_for_predecessor();
  if (slot >= p.order.slots.count) return;
  const int position = p.sorted.positions[slot] = p.order.position_of(slot);
  if (position != kNowhere) p.sorted.tokens[position] = p.order.slots.by_top_k.quotient(slot);
}

}  // namespace

SortedSlots list_slots(const MoeProblem& problem, std::span<const TileTable> tables, Call& call) {
  const Slots slots(problem);
  const auto take = [&] { return static_cast<int32_t*>(call.take(slots.count * sizeof(int32_t))); };
  ListParams params = {.order = count_slots(slots, call),
                       .sorted = {.positions = take(), .tokens = take()},
                       .table_count = static_cast<uint32_t>(tables.size()),
                       .tables = {}};
  std::copy(tables.begin(), tables.end(), params.tables);
  launch_kernel(
      write_lists,
      {params.table_count + ceil_div(slots.count, kTableThreads), kTableThreads, kRoomForSuccessor},
      params, call);
  return params.sorted;
}

}  // namespace gk::cuda
