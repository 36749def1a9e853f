#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "core/activation.h"
#include "core/rows.h"
#include "ops/moe/problem.h"

namespace gk::cpu {
namespace {

using Scoring = RouteProblem::Scoring;

void softmax(std::vector<float>& values) {
  const float largest = *std::max_element(values.begin(), values.end());
  double sum = 0.0;
  for (float& value : values) sum += value = expf(value - largest);
  for (float& value : values) value /= static_cast<float>(sum);
}

void score(Scoring scoring, std::vector<float>& values) {
  if (scoring == Scoring::softmax) return softmax(values);
  for (float& value : values) {
    if (scoring == Scoring::sigmoid) value = sigmoid(value);
    // Above 20, softplus(x) rounds to x.
    if (scoring == Scoring::sqrt_softplus)
      value = sqrtf(value > 20.0f ? value : log1pf(expf(value)));
  }
}

// Moves the `count` best indices to the front, in order. NaN is worst; the lower index wins a tie.
void rank(std::vector<int>& indices, int count, const std::vector<float>& values) {
  std::partial_sort(indices.begin(), indices.begin() + count, indices.end(), [&](int a, int b) {
    if (std::isnan(values[a]) != std::isnan(values[b])) return std::isnan(values[b]);
    return values[a] > values[b] || (!(values[a] < values[b]) && a < b);
  });
}

void append_range(std::vector<int>& indices, int first, int count) {
  indices.resize(indices.size() + count);
  std::iota(indices.end() - count, indices.end(), first);
}

std::vector<int> experts_of_best_groups(const RouteProblem& problem,
                                        const std::vector<float>& choice) {
  const int size = choice.size() / problem.num_groups;
  std::vector<int> groups, experts;
  append_range(groups, 0, problem.num_groups);
  if (problem.top_groups < problem.num_groups) {
    const int counted = smaller(size, problem.groups_by_max ? 1 : 2);
    std::vector<float> merits;
    for (const int group : groups) {
      append_range(experts, group * size, size);
      rank(experts, counted, choice);
      merits.push_back(choice[experts[0]] + (counted > 1 ? choice[experts[1]] : 0.0f));
      experts.clear();
    }
    rank(groups, problem.top_groups, merits);
  }
  for (int i = 0; i < problem.top_groups; ++i) append_range(experts, groups[i] * size, size);
  return experts;
}

}  // namespace

void route(const RouteProblem& problem, Call& call) {
  if (call.dry_run) return;
  const int64_t experts = problem.logits.cols;
  const int top_k = problem.ids.cols;
  std::vector<float> bias(experts), scores(experts), choice(experts), weights(top_k);
  if (problem.bias.present()) load(problem.bias, {0, 0, 0, experts}, bias.data());

  for (int64_t token = 0; token < problem.logits.rows; ++token) {
    load(problem.logits, {0, token, 0, experts}, scores.data());
    score(problem.scoring, scores);
    for (int64_t expert = 0; expert < experts; ++expert)
      choice[expert] = scores[expert] + bias[expert];
    std::vector<int> best = experts_of_best_groups(problem, choice);
    rank(best, top_k, choice);

    float sum = 0.0f;
    for (int slot = 0; slot < top_k; ++slot) sum += scores[best[slot]];
    const float divisor = problem.normalize ? sum + 1e-20f : 1.0f;
    for (int slot = 0; slot < top_k; ++slot) {
      static_cast<int32_t*>(problem.ids.data)[problem.ids.offset(0, token, slot)] = best[slot];
      weights[slot] = scores[best[slot]] / divisor * problem.scale;
    }
    store(problem.weights, {0, token, 0, top_k}, weights.data());
  }
}

}  // namespace gk::cpu
