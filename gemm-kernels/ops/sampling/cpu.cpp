#include <algorithm>
#include <functional>
#include <numeric>
#include <vector>

#include "core/rows.h"
#include "ops/sampling/problem.h"

namespace gk::cpu {
namespace {

std::vector<float> row_of(const Matrix& matrix, int64_t batch, int64_t row) {
  std::vector<float> values(matrix.cols);
  load(matrix, {batch, row, 0, matrix.cols}, values.data());
  return values;
}

// Each item's mass, added to those of the items before it.
template <class Measure>
std::vector<Mass> running_sums(int64_t count, Measure measure) {
  std::vector<Mass> sums(count);
  for (int64_t i = 0; i < count; ++i) sums[i] = (i ? sums[i - 1] : 0) + measure(i);
  return sums;
}

int64_t first_to_reach(const std::vector<Mass>& sums, Mass point) {
  return std::ranges::lower_bound(sums, point) - sums.begin();
}

Filter filter_of(const SampleProblem& p, int64_t row) {
  Filter filter = p.filter;
  if (p.temperatures.present()) load(p.temperatures, {0, 0, row, 1}, &filter.temperature);
  if (p.top_ks.present()) filter.top_k = load_index(p.top_ks, 0, row);
  if (p.top_ps.present()) load(p.top_ps, {0, 0, row, 1}, &filter.top_p);
  if (p.min_ps.present()) load(p.min_ps, {0, 0, row, 1}, &filter.min_p);
  return filter;
}

// The smallest logit that top-k and top-p keep.
float threshold_of(std::vector<float> logits, const Filter& filter) {
  std::ranges::sort(logits, std::greater());
  const float least = filter.has_top_k(logits.size()) ? logits[filter.top_k - 1] : -INFINITY;
  if (!filter.has_top_p()) return least;
  const auto sums = running_sums(logits.size(), [&](int64_t i) {
    return logits[i] >= least ? Masses(filter, logits[0]).of(logits[i]) : 0;
  });
  return logits[first_to_reach(sums, filter.nucleus(sums.back()))];
}

int64_t sample_row(const SampleProblem& p, int64_t row) {
  std::vector<float> logits = row_of(p.logits, 0, row);
  std::ranges::transform(logits, logits.begin(), clean_logit);
  const Filter filter = filter_of(p, row);
  const auto largest = std::ranges::max_element(logits);
  if (filter.is_greedy() || *largest == -INFINITY) return largest - logits.begin();
  const float least = threshold_of(logits, filter);
  const auto sums = running_sums(logits.size(), [&](int64_t word) {
    const Mass mass = Masses(filter, *largest).of(logits[word]);
    return logits[word] >= least && mass >= mass_of(filter.min_p) ? mass : 0;
  });
  return first_to_reach(sums, drawn_point(integer_at(p.random, 0, row), sums.back()));
}

void verify_row(const VerifyProblem& p, int64_t row) {
  const int64_t count = p.draft_ids.cols, words = p.target.cols;
  std::vector<float> draft, target;
  int64_t step = 0;
  for (;; ++step) {
    const int64_t id = step < count ? load_index(p.draft_ids, row, step) : -1;
    const bool is_drafted = id >= 0 && id < words;
    target = row_of(p.target, row, step);
    draft = is_drafted ? row_of(p.draft, row, step) : std::vector<float>(words);
    if (!is_drafted || !accepts(integer_at(p.random, row, step), draft[id], target[id])) break;
    integer_at(p.ids, row, step) = id;
  }
  auto sums =
      running_sums(words, [&](int64_t word) { return mass_of(target[word] - draft[word]); });
  if (sums.back() == 0)
    sums = running_sums(words, [&](int64_t word) { return mass_of(target[word]); });
  const Mass point = drawn_point(integer_at(p.random, row, count), sums.back());
  integer_at(p.ids, row, step) = first_to_reach(sums, point);
  integer_at(p.accepted, 0, row) = step;
  while (++step <= count) integer_at(p.ids, row, step) = -1;
}

}  // namespace

void sample(const SampleProblem& problem, Call& call) {
  if (call.dry_run) return;
  for (int64_t row = 0; row < problem.logits.rows; ++row) {
    integer_at(problem.ids, 0, row) = sample_row(problem, row);
  }
}

void verify_draft(const VerifyProblem& problem, Call& call) {
  if (call.dry_run) return;
  for (int64_t row = 0; row < problem.ids.rows; ++row) verify_row(problem, row);
}

}  // namespace gk::cpu
