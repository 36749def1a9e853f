// Tiles of both operands are widened to fp32, scales included, and multiplied in small patches.
// Every element is summed in the same order wherever it lies, which makes rows batch-invariant.
#include <algorithm>
#include <utility>
#include <vector>

#include "core/activation.h"
#include "core/rows.h"
#include "ops/gemm/cpu/in_fp8.h"
#include "ops/gemm/integers.h"
#include "ops/gemm/problem.h"

namespace gk::cpu {
namespace {

constexpr int64_t kTileRows = 256, kTileCols = kLongestRun, kTileDepth = 128;
static_assert(kTileDepth * 255 * 255 < 1 << 24, "fp32 must hold a tile's sum of integers exactly");
constexpr int64_t kPatchRows = 4, kPatchCols = 8;

// Four lanes exist on every processor that we build for.
constexpr int kLanes = 4;
using Lanes = float __attribute__((vector_size(kLanes * sizeof(float)), aligned(4), may_alias));

// `a` holds rows of `depth` values, and `b` holds `depth` rows of kPatchCols. The patch is summed
// from zero before it joins `sums`, so that the rounding error grows slowly with K.
void add_patch(const float* a, const float* b, int64_t depth, float* sums, int64_t sums_pitch) {
  constexpr int kVectors = kPatchCols / kLanes;
  Lanes patch[kPatchRows][kVectors] = {};
  for (int64_t k = 0; k < depth; ++k) {
    const auto* b_row = reinterpret_cast<const Lanes*>(b + k * kPatchCols);
#pragma GCC unroll 4
    for (int row = 0; row < kPatchRows; ++row) {
      for (int v = 0; v < kVectors; ++v) patch[row][v] += a[row * depth + k] * b_row[v];
    }
  }
  for (int row = 0; row < kPatchRows; ++row) {
    auto* sums_row = reinterpret_cast<Lanes*>(sums + row * sums_pitch);
    for (int v = 0; v < kVectors; ++v) sums_row[v] += patch[row][v];
  }
}

// Rows of one batch of `a` and `out`, with the batch of `b` that they meet.
struct RowRange {
  int64_t batch, group, first, end;
};

// The part of K that is summed over.
struct Depth {
  int64_t first, end;
};

// Groups along K share the one batch of each operand.
int64_t batch_in(const Operand& operand, int64_t batch) {
  return operand.values.batches == 1 ? 0 : batch;
}

class Multiplier {
 public:
  explicit Multiplier(const GemmProblem& problem)
      : problem_(problem),
        pitch_(round_up(smaller(problem.out.cols, kTileCols), kPatchCols)),
        height_(round_up(smaller(problem.out.rows, kTileRows), kPatchRows)),
        a_(height_ * smaller(problem.a.values.cols, kTileDepth)),
        b_(pitch_ * smaller(problem.a.values.cols, kTileDepth)),
        sums_(height_ * pitch_),
        in_integers_(sums_in_integers(problem)),
        integer_sums_(in_integers_ ? sums_.size() : 0) {}

  void multiply(const RowRange& range) { multiply(range, {0, problem_.a.values.cols}); }

  void multiply(const RowRange& range, Depth summed) {
    for (int64_t row = range.first; row < range.end; row += kTileRows) {
      const RowRange rows{range.batch, range.group, row, smaller(range.end, row + kTileRows)};
      for (int64_t own = row; problem_.b_packing.in_fp8 && own < rows.end; ++own)
        token_scales_[own - row] =
            fp8_scale_of_row(problem_.a.values, batch_in(problem_.a, range.batch), own);
      for (int64_t col = 0; col < problem_.out.cols; col += kTileCols) {
        const int64_t cols = smaller(kTileCols, problem_.out.cols - col);
        sum_tile(rows, summed, col, cols);
        if (problem_.out.type == DType::i32) {
          finish_int32_tile(rows, col, cols);
          continue;
        }
        if (in_integers_) scale_integer_sums(rows, col, cols);
        finish_tile(rows, col, cols);
      }
    }
  }

 private:
  // Patches reach past the tile's edge into stale values, and those sums are never read.
  void sum_tile(const RowRange& range, Depth summed, int64_t first_col, int64_t cols) {
    const int64_t rows = range.end - range.first;
    std::fill_n(sums_.begin(), round_up(rows, kPatchRows) * pitch_, 0.0f);
    std::fill(integer_sums_.begin(), integer_sums_.end(), 0);
    for (int64_t k = summed.first; k < summed.end; k += kTileDepth) {
      const int64_t depth = smaller(kTileDepth, summed.end - k);
      for (int64_t row = 0; row < rows; ++row) {
        load_factors(problem_.a, {},
                     {batch_in(problem_.a, range.batch), range.first + row, k, depth},
                     &a_[row * depth]);
        if (problem_.b_packing.in_fp8)
          round_tokens_to_fp8(token_scales_[row], depth, &a_[row * depth]);
      }
      for (int64_t col = 0; col < cols; ++col) {
        float values[kTileDepth];
        load_factors(problem_.b, problem_.b_packing,
                     {batch_in(problem_.b, range.group), first_col + col, k, depth}, values);
        float* column = &b_[col / kPatchCols * kPatchCols * depth + col % kPatchCols];
        for (int64_t i = 0; i < depth; ++i) column[i * kPatchCols] = values[i];
      }
      for (int64_t row = 0; row < rows; row += kPatchRows) {
        for (int64_t col = 0; col < cols; col += kPatchCols) {
          add_patch(&a_[row * depth], &b_[col * depth], depth, &sums_[row * pitch_ + col], pitch_);
        }
      }
      if (in_integers_) move_to_integer_sums(rows, cols);
    }
  }

  void load_factors(const Operand& operand, const Packing& packing, const Run& run,
                    float* values) const {
    if (in_integers_) return load(operand.values, run, values);
    const DType a_type = problem_.a.values.type;
    if (packing.in_fp8) {
      load_weights_in_fp8(operand, packing, run, values);
    } else {
      load(operand, packing, run, values);
      if (is_packed(operand.values.type) && !is_integer(a_type))
        round_to(a_type, run.count, values);
    }
    apply_global_scale(packing, run, values);
  }

  void move_to_integer_sums(int64_t rows, int64_t cols) {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t at = row * pitch_; at < row * pitch_ + cols; ++at) {
        integer_sums_[at] += int32_t(std::exchange(sums_[at], 0.0f));
      }
    }
  }

  int64_t integer_sum(int64_t row, int64_t col) const {
    const Matrix& a = problem_.a.values;
    const int64_t sum = integer_sums_[row * pitch_ + col];
    return a.type == DType::b1 ? differing_bits(a.cols, sum) : sum;
  }

  void scale_integer_sums(const RowRange& range, int64_t first_col, int64_t cols) {
    const auto scale_of = [](const Operand& operand, int64_t batch, int64_t row) {
      if (!operand.scales.present()) return 1.0f;
      return load_scale(operand.scales, batch_in(operand, batch), row, 0);
    };
    for (int64_t row = 0; row < range.end - range.first; ++row) {
      const float row_scale = scale_of(problem_.a, range.batch, range.first + row);
      for (int64_t col = 0; col < cols; ++col) {
        sums_[row * pitch_ + col] = float(integer_sum(row, col)) * row_scale *
                                    scale_of(problem_.b, range.group, first_col + col);
      }
    }
  }

  void finish_int32_tile(const RowRange& range, int64_t first_col, int64_t cols) const {
    const GemmProblem& p = problem_;
    double bias[kTileCols] = {}, c[kTileCols] = {};
    if (p.bias.present()) load(p.bias, {range.group, 0, first_col, cols}, bias);
    for (int64_t row = range.first; row < range.end; ++row) {
      if (p.c.present()) load(p.c, {range.batch, row, first_col, cols}, c);
      for (int64_t i = 0; i < cols; ++i) {
        static_cast<int32_t*>(p.out.data)[p.out.offset(range.batch, row, first_col + i)] =
            finish_int32(p, integer_sum(row - range.first, i), bias[i], c[i]);
      }
    }
  }

  void finish_tile(const RowRange& range, int64_t first_col, int64_t cols) {
    const GemmProblem& p = problem_;
    float bias[kTileCols], c[kTileCols];
    if (p.bias.present()) load(p.bias, {range.group, 0, first_col, cols}, bias);
    for (int64_t row = range.first; row < range.end; ++row) {
      const Run run{range.batch, row, first_col, cols};
      float* values = &sums_[(row - range.first) * pitch_];
      if (p.c.present()) load(p.c, run, c);
      for (int64_t i = 0; i < cols; ++i) {
        float value = p.alpha * values[i];
        if (p.bias.present()) value += bias[i];
        if (p.c.present()) value += p.beta * c[i];
        values[i] = activate(p.activation, value);
      }
      store(p.out, run, values);
    }
  }

  const GemmProblem& problem_;
  int64_t pitch_, height_;
  std::vector<float> a_, b_, sums_;
  float token_scales_[kTileRows];
  bool in_integers_;
  std::vector<int64_t> integer_sums_;
};

void zero_rows_from(const Matrix& out, int64_t batch, int64_t first_row) {
  const float zeros[kLongestRun] = {};
  for_each_run(batch, first_row, out.rows, 0, out.cols,
               [&](const Run& run) { store(out, run, zeros); });
}

void report_plan(Call& call) {
  if (call.report) *call.report += "cpu\n";
  if (call.candidates) *call.candidates += "cpu\n";
}

}  // namespace

void gemm(const GemmProblem& problem, Call& call) {
  report_plan(call);
  if (call.dry_run) return;

  const Groups& groups = problem.groups;
  const int64_t rows = problem.out.rows;
  Multiplier multiplier(problem);
  if (groups.kind == Groups::Kind::none) {
    for (int64_t batch = 0; batch < problem.out.batches; ++batch) {
      multiplier.multiply({batch, batch, 0, rows});
    }
    return;
  }

  int64_t start = 0;
  if (groups.kind == Groups::Kind::along_k) {
    constexpr int64_t kBlock = Groups::kBlockAlongK;
    const int64_t k = problem.a.values.cols, blocks = ceil_div(k, kBlock);
    for (int64_t group = 0; group < groups.indices.cols; ++group) {
      const int64_t end = std::clamp<int64_t>(load_index(groups.indices, 0, group), 0, blocks);
      multiplier.multiply({group, group, 0, rows}, {start * kBlock, smaller(end * kBlock, k)});
      start = end;
    }
    return;
  }
  for (int64_t group = 0; group < groups.indices.cols; ++group) {
    const int64_t end = std::clamp(load_index(groups.indices, 0, group), start, rows);
    if (groups.kind == Groups::Kind::masked) {
      multiplier.multiply({group, group, 0, end});
      if (groups.zero_unused) zero_rows_from(problem.out, group, end);
    } else {
      multiplier.multiply({0, group, start, end});
      start = end;
    }
  }
  if (groups.kind == Groups::Kind::offsets && groups.zero_unused) {
    zero_rows_from(problem.out, 0, start);
  }
}

void gemm_in_runs(const RunsProblem& problem, Call& call) {
  report_plan(call);
  if (call.dry_run) return;
  Multiplier multiplier(problem.product);
  for (int64_t run = 0; run < problem.groups.cols; ++run) {
    const int64_t group = load_index(problem.groups, 0, run), first = run * problem.run_rows;
    if (group < 0 || group >= problem.product.b.values.batches) continue;
    multiplier.multiply(
        {0, group, first, smaller(first + problem.run_rows, problem.product.out.rows)});
  }
}

}  // namespace gk::cpu
