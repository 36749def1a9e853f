// How much work a plan gives each part of the GPU. For groups these are expectations.
#pragma once

#include "ops/gemm/plan/plan.h"

namespace gk::plan {

struct Workload {
  double steps;            // stages of one tile
  double tiles_per_sm;     // on the busiest SM
  double mean_tiles;       // on those that have any
  double blocks_per_sm;    // that run there at once
  double blocks;           // that run at once in all
  double free_share;       // how many blocks of a like successor fit beside them, as a share
  double empty_share;      // of all places for such blocks
  double mean_warpgroups;  // of a tile, that have rows
  double most_warpgroups;
  double tiles_per_group;  // along the rows, and so the readers of each weight
  double most_rows;        // of a group
  double results;          // of one tile

  double weight_bytes, token_bytes;  // of one stage
  double l2_weight_bytes, l2_token_bytes, memory_bytes;
  double reread_bytes;  // of weights that leave L2 early, for groups with more tiles than expected
};

Workload workload_of(const Plan& plan, const Request& request, const DeviceFacts& device);

}  // namespace gk::plan
