// Moves runs of a matrix's row to and from fp32, whatever its type and strides.
#pragma once

#include "core/formats.h"

namespace gk::cpu {

// `count` neighbouring elements of one row.
struct Run {
  int64_t batch, row, col, count;
};

void load(const Matrix& matrix, const Run& run, float* values);
void load(const Operand& operand, const Run& run, float* values);  // times their scales
// Leaves out the global scale, so that a product can round its weights first.
void load(const Operand& operand, const Packing& packing, const Run& run, float* values);
void apply_global_scale(const Packing& packing, const Run& run, float* values);
void load(const Matrix& matrix, const Run& run, double* values);  // which hold any int32
float load_scale(const Scales& scales, int64_t batch, int64_t row, int64_t col);

// Rounds to nearest even. FP8 and integers saturate.
void store(const Matrix& matrix, const Run& run, const float* values);

// To a plain float type or to e4m3, in place.
void round_to(DType type, int64_t count, float* values);

// Visits a rectangle of one batch in runs short enough for a buffer on the stack.
inline constexpr int64_t kLongestRun = 256;

template <class Visit>
void for_each_run(int64_t batch, int64_t first_row, int64_t end_row, int64_t first_col,
                  int64_t end_col, Visit visit) {
  for (int64_t row = first_row; row < end_row; ++row) {
    for (int64_t col = first_col; col < end_col; col += kLongestRun) {
      visit(Run{batch, row, col, smaller(kLongestRun, end_col - col)});
    }
  }
}

}  // namespace gk::cpu
