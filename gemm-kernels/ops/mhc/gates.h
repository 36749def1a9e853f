// From one token's mixes to its gates, and back. Every back end shares this arithmetic.
#pragma once

#include <cmath>

#include "core/activation.h"
#include "ops/mhc/problem.h"

namespace gk::mhc {

GK_HOST_DEVICE constexpr int group_of(int mix) { return smaller(mix / kStreams, kGroups - 1); }

// The values of a `Gating`, or their gradients: `base`, then `scale`.
struct GateWeights {
  static constexpr int kCount = kMixes + kGroups;

  float values[kCount];

  GK_HOST_DEVICE float scale(int mix) const { return values[kMixes + group_of(mix)]; }
  GK_HOST_DEVICE float logit(int mix, float value) const {
    return fmaf(value, scale(mix), values[mix]);
  }
};

GK_HOST_DEVICE float norm_factor(float squares, int64_t cols, float eps) {
  return 1.0f / sqrtf(squares / float(larger<int64_t>(kStreams * cols, 1)) + eps);
}

GK_HOST_DEVICE float pre_gate(float logit, float eps) { return sigmoid(logit) + eps; }

GK_HOST_DEVICE float sigmoid_slope(float logit) { return sigmoid(logit) * sigmoid(-logit); }

enum class Lines { rows, columns };

// A 4 x 4 matrix.
struct Square {
  float values[kPairs];

  template <Lines kLines>
  GK_HOST_DEVICE float& at(int line, int place) {
    return values[kLines == Lines::rows ? line * kStreams + place : place * kStreams + line];
  }
};

// Divides each line by its sum plus `eps`, and tells `note` those divisors in order.
template <Lines kLines, class Note>
GK_HOST_DEVICE void normalize(Square& square, float eps, Note note) {
#pragma unroll
  for (int line = 0; line < kStreams; ++line) {
    const auto at = [&](int place) -> float& { return square.at<kLines>(line, place); };
    const float divisor = (at(0) + at(1)) + (at(2) + at(3)) + eps, factor = reciprocal(divisor);
    note(divisor);
#pragma unroll
    for (int place = 0; place < kStreams; ++place) at(place) *= factor;
  }
}

// Takes `square` and its gradient back through `normalize`. `recall` gives the divisors in reverse.
template <Lines kLines, class Recall>
GK_HOST_DEVICE void undo_normalize(Square& square, Square& gradient, Recall recall) {
#pragma unroll
  for (int line = kStreams - 1; line >= 0; --line) {
    const float divisor = recall(), factor = reciprocal(divisor);
    float along = 0.0f;
#pragma unroll
    for (int place = 0; place < kStreams; ++place)
      along += gradient.at<kLines>(line, place) * square.at<kLines>(line, place);
#pragma unroll
    for (int place = 0; place < kStreams; ++place) {
      gradient.at<kLines>(line, place) = (gradient.at<kLines>(line, place) - along) * factor;
      square.at<kLines>(line, place) *= divisor;
    }
  }
}

GK_HOST_DEVICE Square softmax_of_rows(const GateWeights& weights, const float* mixes) {
  Square square;
#pragma unroll
  for (int i = 0; i < kPairs; ++i)
    square.values[i] = weights.logit(kFirstComb + i, mixes[kFirstComb + i]);
#pragma unroll
  for (int first = 0; first < kPairs; first += kStreams) {
    float* row = square.values + first;
    const float largest = fmaxf(fmaxf(row[0], row[1]), fmaxf(row[2], row[3]));
#pragma unroll
    for (int i = 0; i < kStreams; ++i) row[i] = two_to_the((row[i] - largest) * kLog2E);
  }
  normalize<Lines::rows>(square, 0.0f, [](float) {});
  return square;
}

// How many divisors `sinkhorn` notes.
constexpr int divisor_count(int rounds) { return (2 * rounds - 1) * kStreams; }

template <class Note>
GK_HOST_DEVICE Square sinkhorn(Square square, const Gating& gating, Note note) {
#pragma unroll
  for (float& value : square.values) value += gating.eps;
  normalize<Lines::columns>(square, gating.eps, note);
#pragma unroll 1
  for (int round = 1; round < gating.rounds; ++round) {
    normalize<Lines::rows>(square, gating.eps, note);
    normalize<Lines::columns>(square, gating.eps, note);
  }
  return square;
}

// Writes a token's `post`, `comb` and `saved`. `sums` has its squares, then its products with `fn`.
GK_HOST_DEVICE void write_gates(const PreProblem& p, const GateWeights& weights, int64_t token,
                                const float* sums) {
  const float factor = norm_factor(sums[0], p.streams.cols, p.norm_eps);
  float mixes[kMixes];
#pragma unroll
  for (int i = 0; i < kMixes; ++i) mixes[i] = sums[1 + i] * factor;
  if (p.saved.present()) {
#pragma unroll
    for (int i = 0; i < kSaved; ++i)
      float_at<kSaved>(p.saved, token, i) = i ? mixes[i - 1] : factor;
  }
#pragma unroll
  for (int i = 0; i < kStreams; ++i) {
    const float logit = weights.logit(kFirstPost + i, mixes[kFirstPost + i]);
    float_at<kStreams>(p.post, token, i) = 2.0f * sigmoid(logit);
  }
  const Square comb = sinkhorn(softmax_of_rows(weights, mixes), p.gating, [](float) {});
#pragma unroll
  for (int i = 0; i < kPairs; ++i) float_at<kStreams>(p.comb, token, i) = comb.values[i];
}

// With these, a token's gradient of stream i is
//   pre[i] * grad_x + of_norm * streams[i] + of_products @ fn[i],
// and its share of the gradient of fn[i] is the outer product of `of_products` and streams[i].
struct alignas(16) StreamTerms {
  float of_products[kMixes], pre[kStreams], of_norm;
};

struct TokenGradient {
  StreamTerms terms;
  GateWeights of_weights;
};

// The gradient of the logits of `comb`. `divisors` is scratch memory, used at steps of `stride`.
GK_HOST_DEVICE Square through_sinkhorn(const Square& softmax, Square gradient, const Gating& gating,
                                       float* divisors, int64_t stride) {
  int64_t top = -stride;
  Square square = sinkhorn(softmax, gating, [&](float d) { divisors[top += stride] = d; });
  const auto recall = [&] { return divisors[(top -= stride) + stride]; };
#pragma unroll 1
  for (int round = 1; round < gating.rounds; ++round) {
    undo_normalize<Lines::columns>(square, gradient, recall);
    undo_normalize<Lines::rows>(square, gradient, recall);
  }
  undo_normalize<Lines::columns>(square, gradient, recall);
  square = softmax;
  undo_normalize<Lines::rows>(square, gradient, [] { return 1.0f; });
#pragma unroll
  for (int i = 0; i < kPairs; ++i) gradient.values[i] *= softmax.values[i];
  return gradient;
}

// `of_pre` has the products of `grad_x` with each stream.
GK_HOST_DEVICE TokenGradient through_gates(const PreBackwardProblem& p, const GateWeights& weights,
                                           int64_t token, const float* of_pre, float* divisors,
                                           int64_t stride) {
  float mixes[kMixes];
#pragma unroll
  for (int i = 0; i < kMixes; ++i) mixes[i] = float_at<kSaved>(p.saved, token, 1 + i);
  Square of_comb;
#pragma unroll
  for (int i = 0; i < kPairs; ++i) of_comb.values[i] = float_at<kStreams>(p.grad_comb, token, i);
  of_comb = through_sinkhorn(softmax_of_rows(weights, mixes), of_comb, p.gating, divisors, stride);

  TokenGradient result{};
  float* of_logits = result.of_weights.values;  // which is the gradient of `base`
#pragma unroll
  for (int i = 0; i < kStreams; ++i) {
    const float pre_logit = weights.logit(i, mixes[i]);
    const float post_logit = weights.logit(kFirstPost + i, mixes[kFirstPost + i]);
    result.terms.pre[i] = pre_gate(pre_logit, p.gating.eps);
    of_logits[i] = of_pre[i] * sigmoid_slope(pre_logit);
    of_logits[kFirstPost + i] =
        2.0f * float_at<kStreams>(p.grad_post, token, i) * sigmoid_slope(post_logit);
  }
#pragma unroll
  for (int i = 0; i < kPairs; ++i) of_logits[kFirstComb + i] = of_comb.values[i];

  const float factor = float_at<kSaved>(p.saved, token, 0);
  float along = 0.0f;
#pragma unroll
  for (int i = 0; i < kMixes; ++i) {
    result.of_weights.values[kMixes + group_of(i)] += of_logits[i] * mixes[i];
    result.terms.of_products[i] = of_logits[i] * weights.scale(i) * factor;
    along += result.terms.of_products[i] * mixes[i];
  }
  result.terms.of_norm = -along * factor / float(larger<int64_t>(kStreams * p.streams.cols, 1));
  return result;
}

}  // namespace gk::mhc
