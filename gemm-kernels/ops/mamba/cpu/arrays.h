// Elements and lines of an Array in fp32, and gradients that are summed over axes which it lacks.
#pragma once

#include <vector>

#include "core/rows.h"
#include "ops/mamba/problem.h"

namespace gk::cpu {
inline namespace ssm {  // keeps these short names apart from other families' when linking

using mamba::Array;
using mamba::Extent;

inline Matrix line_of(const Array& array, const Extent& at, int64_t count) {
  char* first = static_cast<char*>(array.data);
  first += array.offset(at[0], at[1], at[2], at[3]) * size_of(array.type);
  return {first, array.type, 1, 1, count, 0, 0, array.strides[3]};
}

// `count` elements along the last axis. An absent array reads as zeros, and takes no writes.
inline void get(const Array& array, const Extent& at, int64_t count, float* values) {
  if (array.present()) return load(line_of(array, at, count), Run{0, 0, 0, count}, values);
  std::fill_n(values, count, 0.0f);
}

inline void put(const Array& array, const Extent& at, int64_t count, const float* values) {
  if (array.present()) store(line_of(array, at, count), Run{0, 0, 0, count}, values);
}

inline float get(const Array& array, const Extent& at) {
  float value;
  get(array, at, 1, &value);
  return value;
}

inline void put(const Array& array, const Extent& at, float value) { put(array, at, 1, &value); }

class Sums {
 public:
  Sums(const Array& target, const Extent& sizes) : target_(target) {
    int64_t count = 1;
    for (int axis = 3; axis >= 0; --axis) {
      const bool is_kept = target.strides[axis] != 0;
      sizes_[axis] = is_kept ? sizes[axis] : 1;
      dense_.strides[axis] = is_kept ? count : 0;
      count *= sizes_[axis];
    }
    sums_.resize(count);
  }

  double& operator[](const Extent& at) { return sums_[dense_.offset(at[0], at[1], at[2], at[3])]; }

  void write() const {
    for (size_t i = 0; i < sums_.size(); ++i) {
      Extent at;
      int64_t rest = i;
      for (int axis = 3; axis >= 0; rest /= sizes_[axis--]) at[axis] = rest % sizes_[axis];
      put(target_, at, sums_[i]);
    }
  }

 private:
  Array target_, dense_;
  Extent sizes_;
  std::vector<double> sums_;
};

}  // namespace ssm
}  // namespace gk::cpu
