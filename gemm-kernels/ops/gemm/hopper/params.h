// The argument of every Hopper kernel.
#pragma once

#include <cuda.h>

#include "device/schedule.h"
#include "ops/gemm/decoding/params.h"
#include "ops/gemm/problem.h"

namespace gk::hopper {

// The copy engine fills rows past an operand's end with zeros, but much more slowly than it loads
// real ones. So the last box has a map of its own, and the rest of its stage keeps what it held.
struct OperandMaps {
  CUtensorMap whole, tail;
};

struct OperandShape {
  int32_t rows, box_rows, tail_rows;
  bool is_batched;
};

// Row r of the tokens is row `sources[r]` of `data`, and likewise for their scales.
struct GatheredRows {
  const int32_t* sources;
  const void* data;
  uint32_t row_bytes;

  // Rows that are not in use repeat one that is.
  GK_HOST_DEVICE uint32_t source_of(const Tile& tile, int row) const {
    return tile.rows > 0 ? sources[tile.row + smaller(row, tile.rows - 1)] : 0;
  }
};

// Where an array has two entries, the second is for the up half of a gated product.
struct LoadParams {
  OperandShape tokens, weights;
  Scales token_scales;
  Scales weight_scales[2];
  int64_t scale_bytes_along_k[2];  // from one to the next: the tokens', then the weights'
  int32_t k;
  int32_t token_run_step;  // by which `early_bytes` of the main loop moves from stage to stage
  int32_t prefetch_blocks, prefetch_stride;
  // Such scales are fp32, next to each other along the rows, and aligned.
  bool token_scales_are_runs, weight_scales_are_runs;
  bool weights_read_once;
  bool schedule_is_early;  // the schedule may be read before the predecessor has finished
  int32_t group_map_count;
  const CUtensorMap* group_maps;  // if any: each group's own, for its tokens and for its weights
  PlainInput plain_input;
  GatheredRows gathered;
  int32_t head_start;  // in stages: see wide/head_start.cuh

  // Whether each stage's token scales are a run that is aligned as the first one is.
  GK_HOST_DEVICE bool has_like_runs() const { return token_scales_are_runs && token_run_step == 0; }
};

struct EpilogueParams {
  Matrix out, c;
  Scales column_scales[2];  // of weights whose scales do not change along K
  Matrix bias[2];
  Scales out_scales;
  float alpha, beta;
  Activation activation;
  Gate gating;
  int32_t owned_rows, owner_factor;  // gated split K: row r goes to rank r * owner_factor >> 16
  bool is_swiglu;
  bool adds_to_out;     // `c` is `out`, so the copy engine may add final sums to it
  bool sums_are_final;  // as fp32 or int32, and leave through the copy engine
  bool has_out_map;
  bool counts_bits;
  bool has_column_terms;  // alpha, column scales or bias
  bool from_fragments;    // the results are converted in registers
  bool vectors;           // out and c can be accessed four elements at a time
  bool bulk_rows;         // the copy engine can write rows of out
};

struct Params {
  Schedule schedule;
  plan::SharedLayout shared;
  LoadParams load;
  EpilogueParams epilogue;
  decoding::Params decoding;
  RowGate row_gate;
  OperandMaps token_maps, weight_maps[2];
  CUtensorMap out_map;
};

}  // namespace gk::hopper
