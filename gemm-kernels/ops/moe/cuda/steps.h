// The steps of an MoE layer around its products. A slot is one of a token's top_k choices, and its
// position is the row that it has in every matrix between the steps.
#pragma once

#include <span>

#include "core/call.h"
#include "device/tile_table.h"
#include "ops/moe/problem.h"

namespace gk::cuda {

// Shared memory holds a counter for each expert and a position for each of a token's slots.
inline constexpr int kMaxMoeExperts = 8192, kMaxMoeTopK = 1024;
inline constexpr int kMaxMoeSlots = 2'000'000'000;  // positions have 32 bits
inline constexpr int kMaxMoeTables = 3;

// The position of a slot that names no expert.
inline constexpr int kNowhere = -1;

// The slots of the first token.
inline LoneRows lone_rows_of(const MoeProblem& problem) {
  const Matrix& ids = problem.ids;
  return {ids.data, ids.col_stride, int32_t(problem.down.values.batches), ids.type == DType::i64};
}

struct SortedSlots {
  int32_t* positions = nullptr;  // [tokens, top_k]
  int32_t* ends = nullptr;       // of each expert's rows; sure to exist only if no table was given
  int32_t* tokens = nullptr;     // of each position; only from `list_slots`
};

// Sorts the slots by expert, keeping their order within each, fills the tables, and writes each
// token to its positions in `rows`, quantised if that is FP8. `rows` comes from `take_matrix`.
SortedSlots sort_and_scatter(const MoeProblem& problem, const Operand& rows,
                             std::span<const TileTable> tables, Call& call);

// Likewise, but writes no token.
SortedSlots list_slots(const MoeProblem& problem, std::span<const TileTable> tables, Call& call);

// The fp32 results of the first products: a matrix from `take_matrix` each, or the two halves of
// one, side by side or with alternating columns; or without a gate, the same matrix twice.
struct GateInputs {
  Matrix gate, up;
};

// out = gated(gate, up), quantised if it is 8-bit. fp16 is written as by `narrow_to_fp16`. `out`
// comes from `take_matrix`.
void apply_gate(const Gate& gating, const GateInputs& inputs, const Operand& out, Call& call);

// Scales each row of `wide` into fp16's range, and writes its scale to `out.scales`.
void narrow_to_fp16(const Matrix& wide, const Operand& out, const Call& call);

// The experts' outputs are rows * scales + bias. Only fp32 rows may have the last two.
struct ExpertOutputs {
  Matrix rows;
  const float* scales = nullptr;  // one for each row
  Matrix bias = {};               // [E, 1, H]
};

// Adds each token's outputs, times their weights, into `problem.out`. Positions are early under the
// same condition as a product's table. Absent rows give zeros. Without positions, there is one
// token, whose slots are not sorted.
void sum_slots(const MoeProblem& problem, const ExpertOutputs& outputs, const int32_t* positions,
               bool positions_are_early, const Call& call);

}  // namespace gk::cuda
