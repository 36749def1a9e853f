// Gradients that many threads contribute to. Each writes its own term, and a second kernel sums
// them in a fixed order.
#pragma once

#include "ops/mamba/problem.h"

namespace gk::cuda::ssm {

// Indexed like the target, but with a place for each index along the axes that the target lacks,
// and several parts of each.
struct Terms : mamba::Array {
  int64_t part_stride = 0;

  GK_HOST_DEVICE float& at(int64_t part, int64_t i, int64_t j, int64_t k, int64_t l) const {
    return static_cast<float*>(data)[part * part_stride + offset(i, j, k, l)];
  }
};

class SumOfTerms {
 public:
  // Takes workspace. Every term must be written. For an absent target, the terms are absent too.
  SumOfTerms(const mamba::Array& target, const mamba::Extent& sizes, int64_t parts, Call& call);

  void finish(const Call& call) const;

  Terms terms;
  mamba::Array target;
  int64_t sizes[4] = {1, 1, 1, 1};  // of the target
  int64_t elements = 1, count = 0;  // the terms lie as [count, elements]
};

}  // namespace gk::cuda::ssm
