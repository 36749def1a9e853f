// Heads as the references read, average and write them.
#pragma once

#include <cmath>
#include <vector>

#include "core/rows.h"
#include "ops/attention/problem.h"

namespace gk::cpu {

using Values = std::vector<float>;

inline const Values& read(const Matrix& head, Values& values) {
  values.resize(head.cols);
  load(head, {0, 0, 0, head.cols}, values.data());
  return values;
}

inline float number(const Matrix& numbers, int64_t index, float if_absent) {
  if (numbers.present()) load(numbers, {0, 0, index, 1}, &if_absent);
  return if_absent;
}

// A mean of vectors, each weighted by the exponential of its logit.
class SoftMean {
 public:
  explicit SoftMean(int64_t size) : sums_(size) {}

  // A sink, or a weight that is dropped, adds to the total alone.
  void add(double logit, const Values& values = {}) {
    if (logit == -INFINITY) return;
    if (logit > largest_) {
      const double correction = std::exp(largest_ - logit);
      total_ *= correction;
      for (double& sum : sums_) sum *= correction;
      largest_ = logit;
    }
    const double weight = std::exp(logit - largest_);
    total_ += weight;
    for (size_t i = 0; i < values.size(); ++i) sums_[i] += weight * values[i];
  }

  void write(const Tokens& out, const Tokens& lse, int64_t token, int64_t head,
             float factor = 1.0f) const {
    Values mean;
    for (const double sum : sums_) mean.push_back(total_ == 0 ? 0 : sum / total_ * factor);
    store(out.head_of(token, head), {0, 0, 0, out.size()}, mean.data());
    const float logarithm = largest_ + std::log(total_);
    if (lse.present()) store(lse.head_of(token, head), {0, 0, 0, 1}, &logarithm);
  }

 private:
  std::vector<double> sums_;
  double largest_ = -INFINITY, total_ = 0;
};

}  // namespace gk::cpu
