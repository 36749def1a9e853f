// What the host knows of the indexer's kernels.
#pragma once

#include "core/divisor.h"
#include "ops/indexer/problem.h"

namespace gk::cuda::indexer {

inline constexpr int kThreads = 256;
inline constexpr int kKeyBytes = 128;  // shorter keys are padded with zeros
inline constexpr int kMostHeads = 256, kMostGroupQueries = 16;

// A query of the group that a block has in shared memory.
struct alignas(16) QuerySlot {
  int first_key, end_key;
  int64_t out_offset;  // of key 0, in elements
};

// Where a block's share of the work begins: `offset` is a cost within that group.
struct Cursor {
  int group, offset;
};

// In shared memory, after the heads and their weights.
struct Notes {
  QuerySlot queries[kMostGroupQueries];
  int64_t warp_costs[kThreads / 32];
  Cursor cursor;
};

// A group is neighbouring queries of one sequence, which read each key once for all of them.
struct Params {
  IndexerProblem problem;
  int groups, sequence_groups, group_queries;
  int head_rows;  // of a query, padded with zeros to whole steps
  Divisor by_sequence_groups, by_head_rows, by_page_size;
  uint32_t weights_offset, notes_offset;  // in shared memory, which the heads begin
};

struct Kernel {
  void (*function)(Params);
  int head_step;  // the heads that it multiplies at a time
  int row_bytes;  // of a head in shared memory
  int most_rows, blocks_per_sm;
};

Kernel warp_kernel();
Kernel warpgroup_kernel(int64_t heads);  // for Hopper

// Without tensor cores, for any sizes and strides.
void score_each(const IndexerProblem& problem, Call& call);
void fill_unused(const IndexerProblem& problem, Call& call);

}  // namespace gk::cuda::indexer
