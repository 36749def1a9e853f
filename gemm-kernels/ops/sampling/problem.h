// The checked calls of sampling, and the arithmetic that every back end shares.
#pragma once

#include <cmath>

#include "core/activation.h"
#include "core/call.h"
#include "core/matrix.h"

namespace gk {

// A probability in fixed point. Sums are exact, so their order never changes a draw.
using Mass = uint64_t;
inline constexpr float kUnitMass = 0x1p40f;
inline constexpr int64_t kMostWords = 1 << 23;  // whose masses add up without overflow

// NaN gives 0.
GK_HOST_DEVICE Mass mass_of(float probability) {
  return probability > 0.0f ? Mass(smaller(probability, 1.0f) * kUnitMass) : 0;
}

GK_HOST_DEVICE int64_t& integer_at(const Matrix& integers, int64_t row, int64_t col) {
  return static_cast<int64_t*>(integers.data)[integers.offset(0, row, col)];
}

// In [0, 1), from the lowest 53 bits.
GK_HOST_DEVICE double uniform_of(int64_t random) {
  return double(random & ((int64_t{1} << 53) - 1)) * 0x1p-53;
}

// The word that is drawn is the first at which the running sum of masses reaches this.
GK_HOST_DEVICE Mass drawn_point(int64_t random, Mass total) {
  return smaller<Mass>(uniform_of(random) * total + 1, total);
}

// One row's settings. Those from the device may be any value.
struct Filter {
  float temperature = 1.0f;
  int64_t top_k = 0;
  float top_p = 1.0f, min_p = 0.0f;

  GK_HOST_DEVICE bool is_greedy() const { return !(temperature > 0.0f); }
  GK_HOST_DEVICE bool has_top_k(int64_t words) const { return top_k > 0 && top_k < words; }
  GK_HOST_DEVICE bool has_top_p() const { return top_p < 1.0f; }

  GK_HOST_DEVICE Mass nucleus(Mass total) const {
    return smaller<Mass>(larger(ceil(double(top_p) * total), 1.0), total);
  }
};

// The masses of one row's logits. The largest has a unit mass, even if it is infinite.
struct Masses {
  float largest, factor;

  // No factor may be 0, or an infinite temperature would give minus infinity a NaN.
  GK_HOST_DEVICE Masses(const Filter& filter, float largest_logit)
      : largest(largest_logit), factor(larger(kLog2E / filter.temperature, 0x1p-126f)) {}

  GK_HOST_DEVICE float octaves(float logit) const {
    return logit == largest ? 0.0f : (logit - largest) * factor;
  }
  GK_HOST_DEVICE Mass of(float logit) const { return mass_of(two_to_the(octaves(logit))); }
};

// NaN counts as minus infinity, and the two zeros as one.
GK_HOST_DEVICE float clean_logit(float logit) { return logit == logit ? logit + 0.0f : -INFINITY; }

struct SampleProblem {
  Matrix logits;       // [1, B, V]
  Matrix random, ids;  // [1, 1, B], i64
  Filter filter;
  Matrix temperatures, top_ks, top_ps, min_ps;  // [1, 1, B], each in place of the filter's own
};

struct VerifyProblem {
  Matrix draft_ids;      // [1, B, n]
  Matrix draft, target;  // [B, n, V] and [B, n + 1, V]
  Matrix random, ids;    // [1, B, n + 1], i64
  Matrix accepted;       // [1, 1, B], i64
};

GK_HOST_DEVICE bool accepts(int64_t random, float draft, float target) {
  return target > 0.0f && uniform_of(random) * draft < target;
}

namespace cpu {
void sample(const SampleProblem& problem, Call& call);
void verify_draft(const VerifyProblem& problem, Call& call);
}  // namespace cpu

namespace cuda {
void sample(const SampleProblem& problem, Call& call);
void verify_draft(const VerifyProblem& problem, Call& call);
}  // namespace cuda

}  // namespace gk
