// The argument of every Hopper kernel.
#pragma once

#include <cuda.h>

#include "core/problem.h"
#include "plan/plan.h"
#include "schedule/schedule.h"

namespace gk::hopper {

// Where an array has two entries, the second is for the up half of a gated product.
struct LoadParams {
  Scales token_scales;
  Scales weight_scales[2];
  int32_t token_rows, weight_rows, k;  // of the whole operands
  int32_t stage_bytes;                 // that the copy engine delivers
  int32_t prefetch_blocks;
  bool batched_tokens;
  bool weights_read_once;
  bool schedule_is_early;  // the schedule may be read before the predecessor has finished
};

struct EpilogueParams {
  Matrix out, c;
  Scales column_scales[2];  // of weights whose scales do not change along K
  Matrix bias[2];
  Scales out_scales;
  float alpha, beta;
  Activation activation;
  Gate gating;
  int32_t owned_rows, owner_factor;  // with split K, row r goes to rank r * owner_factor >> 16
  bool has_column_terms;             // alpha, column scales or bias
  bool from_fragments;               // the results go from registers straight to the copy engine
  bool vectors;                      // out and c can be accessed four elements at a time
  bool bulk_rows;                    // the copy engine can write rows of out
  bool bulk_boxes;                   // `out_map` is valid
};

struct Params {
  CUtensorMap token_map, weight_maps[2], out_map;
  Schedule schedule;
  plan::SharedLayout shared;
  LoadParams load;
  EpilogueParams epilogue;
  int32_t knobs;
};

}  // namespace gk::hopper
