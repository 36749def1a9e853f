// Which stacks of matrices go to a library's batched form. The limits follow those that torch has
// measured for the same calls.
#pragma once

#include "ops/tensor/libraries.h"

namespace gk::tensor {

// Batched kernels count matrices, or right-hand sides, along an axis of the grid with this limit.
inline constexpr int kMostInBatch = 65535;

enum class Form { one_at_a_time, batch_of_cusolver, batch_of_cublas };

// gesvdj has only a batched form, and the caller lays its results out for it.
inline bool suits_gesvdj(int64_t count, int64_t rows, int64_t cols, const Options& options) {
  return !options.batch_invariant && count > 1 && rows <= 32 && cols <= 32;
}

inline bool suits_cublas(const SolverProblem& p) {
  const int64_t rows = p.a.rows, cols = p.a.cols;
  switch (p.routine) {
    case Routine::getrf:
      if (p.count == 2) return rows == cols && rows <= (p.type == DType::f64 ? 64 : 128);
      return rows == cols && rows * cols <= p.count * 128 * 128;
    case Routine::geqrf:
      return rows <= 256 && p.count >= rows / 16;
    case Routine::potrs:
    case Routine::getrs:
      return (p.count > 8 || rows < 64) && p.b.cols <= kMostInBatch;
    default:
      return false;
  }
}

inline Form form_for(const SolverProblem& p, const Options& options) {
  // The forms round differently, and the choice among them depends on the count.
  if (options.batch_invariant) return Form::one_at_a_time;
  if (p.routine == Routine::syevd && p.a.rows <= 512) return Form::batch_of_cusolver;
  if (p.count == 1) return Form::one_at_a_time;
  if (p.routine == Routine::potrf || p.routine == Routine::syevd || p.routine == Routine::gesvdj ||
      (p.routine == Routine::potrs && p.b.cols == 1)) {
    return Form::batch_of_cusolver;
  }
  return suits_cublas(p) ? Form::batch_of_cublas : Form::one_at_a_time;
}

inline int last_batch_of(const SolverProblem& p, int most) { return (p.count - 1) % most + 1; }

// Calls `run(first, count)` for each batch, but not in a dry run.
template <class Run>
void for_each_batch(const SolverProblem& p, int most, const Call& call, Run run) {
  for (int64_t first = 0; first < p.count && !call.dry_run; first += most)
    run(first, int(smaller<int64_t>(p.count - first, most)));
}

}  // namespace gk::tensor
