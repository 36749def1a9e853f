#include <algorithm>

#include "core/rows.h"
#include "ops/quantize/problem.h"

namespace gk::cpu {
namespace {

constexpr int64_t kBlock = TransposeProblem::kBlock;

// Fills one block of `transposed` from `count` rows of x, and zeros.
void fill_block(const TransposeProblem& problem, int64_t block, int64_t first_row, int64_t count,
                Call& call) {
  const Matrix& x = problem.x;
  if (x.cols == 0) return;
  Operand target = problem.transposed;
  target.values.data =
      static_cast<char*>(target.values.data) + target.values.offset(0, 0, block * kBlock);
  target.scales.data = static_cast<float*>(target.scales.data) + block * target.scales.col_stride;

  const float zeros[kBlock] = {};
  for (int64_t batch = 0; batch < x.batches; ++batch) {
    for (int64_t row = 0; row < x.cols; ++row) {
      store(target.values, {batch, row, count, kBlock - count}, zeros);
      static_cast<float*>(target.scales.data)[target.scales.offset(batch, row, 0)] =
          scale_for(0, target.values.type);
    }
  }
  if (count == 0) return;
  void* first = static_cast<char*>(x.data) + x.offset(0, first_row, 0) * size_of(x.type);
  quantize({{first, x.type, x.batches, x.cols, count, x.batch_stride, x.col_stride, x.row_stride},
            target},
           call);
}

}  // namespace

void quantize_transposed(const TransposeProblem& problem, Call& call) {
  if (call.dry_run) return;
  if (problem.out.values.present()) quantize({problem.x, problem.out}, call);

  const int64_t groups = problem.offsets.cols, rows = problem.x.rows;
  int64_t block = 0, start = 0;
  for (int64_t group = 0; group <= groups; ++group) {
    const int64_t end =
        group < groups ? std::clamp(load_index(problem.offsets, 0, group), start, rows) : rows;
    for (int64_t row = start; row < end; row += kBlock) {
      fill_block(problem, block++, row, smaller(kBlock, end - row), call);
    }
    const Matrix& ends = problem.block_ends;
    if (group < groups) static_cast<int32_t*>(ends.data)[ends.offset(0, 0, group)] = block;
    start = end;
  }
  while (block * kBlock < problem.transposed.values.cols) fill_block(problem, block++, 0, 0, call);
}

}  // namespace gk::cpu
