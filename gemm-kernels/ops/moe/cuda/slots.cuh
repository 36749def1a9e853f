// Reads the experts that slots name.
#pragma once

#include "device/tiling.cuh"
#include "ops/moe/problem.h"

namespace gk::cuda {

inline constexpr int kNoExpert = -1;

struct Slots {
  explicit Slots(const MoeProblem& problem)
      : ids(problem.ids),
        count(ids.rows * ids.cols),
        top_k(ids.cols),
        experts(problem.down.values.batches),
        by_top_k(top_k) {}

  // The experts of slots `first`, `first + step` and so on, with all loads in flight together. A
  // wrong id, or a slot past the last, gives kNoExpert.
  template <int kCount>
  GK_DEVICE void load(int first, int step, int (&named)[kCount]) const {
    ids.type == DType::i64 ? load_as<int64_t>(first, step, named)
                           : load_as<int32_t>(first, step, named);
  }

  Matrix ids;
  int count, top_k, experts;
  Divisor by_top_k;

 private:
  template <class Id, int kCount>
  GK_DEVICE void load_as(int first, int step, int (&named)[kCount]) const {
    Id loaded[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int slot = first + i * step;
      const int64_t offset = ids.offset(0, by_top_k.quotient(slot), by_top_k.remainder(slot));
      loaded[i] = slot < count ? static_cast<const Id*>(ids.data)[offset] : kNoExpert;
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      named[i] = loaded[i] >= 0 && loaded[i] < experts ? static_cast<int>(loaded[i]) : kNoExpert;
    }
  }
};

}  // namespace gk::cuda
