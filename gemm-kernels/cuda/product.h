// A product on our own tensor-core kernels, in two steps, so that the caller can write the tile
// table of a grouped product in between.
#pragma once

#include <optional>

#include "core/call.h"
#include "core/problem.h"
#include "plan/plan.h"
#include "schedule/tile_table.h"

namespace gk::cuda {

// Makes a product gated: `b` and `bias` are the gate's, and out = gated(a @ b.T, a @ up.T), biases
// included. An FP8 `out` is quantised in blocks of 1 x 128, with its fp32 scales in `out_scales`.
struct GatedHalf {
  Operand up;
  Matrix up_bias;
  Gate gating;
  Scales out_scales;
};

struct Product {
  GemmProblem problem;
  std::optional<GatedHalf> gated;
  plan::Plan plan;
  TileTable table = {};  // for a grouped problem: the caller fills it on the stream before `launch`
  // Set this if a kernel that waits for the table's writer runs between that writer and `launch`.
  bool table_is_early = false;
};

// Whether `prepare` takes this problem with a gated half. The answer ignores the number of rows.
bool can_fuse_gate(const GemmProblem& problem, const GatedHalf& gated);

// Plans, and takes the table's memory. Of `problem.groups` it uses `kind` and `expected_rows`.
// M, N and K are positive.
Product prepare(const GemmProblem& problem, const std::optional<GatedHalf>& gated, Call& call);

// Copies operands that the copy engine cannot read, then multiplies. Call it in a dry run too.
void launch(const Product& product, Call& call);

}  // namespace gk::cuda
