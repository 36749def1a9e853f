// The checked calls of the tensor toolkit. Their spaces are simplified.
#pragma once

#include "core/call.h"
#include "core/matrix.h"
#include "gemm_kernels/tensor_table.h"
#include "ops/tensor/space.h"

namespace gk {
namespace tensor {

#define GK_OP_MEMBER(NAME, name, code, types, operands, names) name = code,
enum class Op : int32_t { GK_ELEMENTWISE_TABLE(GK_OP_MEMBER) };
#undef GK_OP_MEMBER

// The table's column of types.
enum class Takes { FLOATS, INTEGERS, NUMBERS, BITS, ALL, TEST, SELECT, CAST };

struct ElementwiseProblem {
  Op op;
  int operands;
  Arithmetic arithmetic;
  Elements slots[kSlots];
  Elements factor;
  Space space;  // not empty
};

// What becomes of each line. The first values are those of gk_reduction.
// clang-format off
enum class Task : int32_t {
  sum = 1, prod, amax, amin, argmax, argmin, any, all, mean, var, std, norm, logsumexp,
  nonzeros, norm1, norm2, largest_magnitude, least_magnitude,  // norms of order 0, 1, 2 and ±inf
  last_argmax, last_argmin,
  softmax, log_softmax, softmax_backward, log_softmax_backward,
  normalize, normalize_backward, affine_backward,
};
// clang-format on

struct LineSettings {
  Task task;
  int64_t length = 0;    // of a line
  double parameter = 0;  // a correction, a norm's order, or eps
  bool centered = true;  // false in an RMS norm
  bool given = false;    // a norm's statistics are read from kFirst and kSecond
};

// A line for each element of `kept`, which is not empty. reducers.h and row_jobs.h tell each task's
// slots.
struct LineProblem {
  LineSettings settings;
  Arithmetic arithmetic;
  Elements slots[kSlots];
  Space kept, reduced;
};

// Copies the slices of a dense tensor to or from those that `index` names in another.
struct IndexProblem {
  static constexpr int kDense = 0, kIndexed = 1;  // slots. kPosition tells the entry of `index`

  bool scatters;
  void *dense, *indexed;
  int bytes;                     // of an element
  Matrix index;                  // [1, 1, n]
  int64_t slices, slice_stride;  // of the indexed tensor
  Space space;                   // not empty
};

}  // namespace tensor

namespace cpu {
void elementwise(const tensor::ElementwiseProblem& problem, Call& call);
void reduce_lines(const tensor::LineProblem& problem, Call& call);
void scan_lines(const tensor::LineProblem& problem, Call& call);
void normalize_lines(const tensor::LineProblem& problem, Call& call);
void copy_slices(const tensor::IndexProblem& problem, Call& call);
}  // namespace cpu

namespace cuda {
void elementwise(const tensor::ElementwiseProblem& problem, Call& call);
void reduce_lines(const tensor::LineProblem& problem, Call& call);
void scan_lines(const tensor::LineProblem& problem, Call& call);
void normalize_lines(const tensor::LineProblem& problem, Call& call);
void copy_slices(const tensor::IndexProblem& problem, Call& call);
}  // namespace cuda

}  // namespace gk
