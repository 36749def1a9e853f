#include "ops/gemm/cuda/passes.h"

#include "device/copy.h"
#include "ops/gemm/cuda/epilogue.h"
#include "ops/gemm/integers.h"

namespace gk::cuda {

void run_in_two_passes(const GemmProblem& problem, Call& call) {
  const Matrix& out = problem.out;
  const DType type = out.type == DType::i32 ? DType::i32 : DType::f32;
  GemmProblem sums;
  sums.a = problem.a;
  sums.b = problem.b;
  sums.counts_bits = problem.counts_bits;
  sums.out = take_matrix(type, out.batches, out.rows, out.cols, call);
  gemm(sums, call);
  apply_epilogue(problem, sums.out, call);
}

void run_in_parts(const GemmProblem& problem, Call& call) {
  const Matrix &a = problem.a.values, &b = problem.b.values, &out = problem.out;
  const int64_t length = longest_int32_sum(a.type, b.type), parts = ceil_div(a.cols, length);
  const Matrix sums = take_matrix(DType::i32, parts * out.batches, out.rows, out.cols, call);
  const auto moved = [](Matrix matrix, int64_t elements) {
    const uintptr_t address = reinterpret_cast<uintptr_t>(matrix.data);
    matrix.data = reinterpret_cast<void*>(address + elements * size_of(matrix.type));
    return matrix;
  };
  for (int64_t index = 0; index < parts; ++index) {
    GemmProblem part;
    part.a.values = moved(a, index * length * a.col_stride);
    part.b.values = moved(b, index * length * b.col_stride);
    part.a.values.cols = part.b.values.cols = smaller(length, a.cols - index * length);
    part.out = moved(sums, index * out.batches * sums.batch_stride);
    part.out.batches = out.batches;
    part.groups = problem.groups;
    gemm(part, call);
  }
  apply_epilogue(problem, sums, call);
}

}  // namespace gk::cuda
