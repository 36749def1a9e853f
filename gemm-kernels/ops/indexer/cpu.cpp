#include <cmath>
#include <vector>

#include "core/rows.h"
#include "ops/indexer/problem.h"

namespace gk::cpu {
namespace {

// One query's heads, in fp32.
class Query {
 public:
  Query(const IndexerProblem& p, int64_t token)
      : p_(p),
        by_column_(p.q.cols * p.q.rows),
        weights_(p.q.rows),
        sums_(p.q.rows),
        row_(p.q.cols) {
    load(p.weights, {0, token, 0, p.q.rows}, weights_.data());
    for (int64_t head = 0; head < p.q.rows; ++head) {
      load(p.q, {token, head, 0, p.q.cols}, row_.data());
      for (int64_t col = 0; col < p.q.cols; ++col) by_column_[col * p.q.rows + head] = row_[col];
    }
  }

  float score(KeyPlace place) {
    if (!p_.exists(place)) return -INFINITY;
    const int64_t heads = p_.q.rows;
    load(p_.keys, {place.page, place.slot, 0, p_.q.cols}, row_.data());
    sums_.assign(heads, 0.0f);
    for (int64_t col = 0; col < p_.q.cols; ++col) {
      const float value = row_[col];
      for (int64_t head = 0; head < heads; ++head)
        sums_[head] += value * by_column_[col * heads + head];
    }
    float total = 0.0f;
    for (int64_t head = 0; head < heads; ++head)
      total += weights_[head] * larger(sums_[head], 0.0f);  // which keeps NaN
    return total * p_.scales.load(place.page, place.slot);
  }

 private:
  const IndexerProblem& p_;
  std::vector<float> by_column_, weights_, sums_, row_;
};

}  // namespace

void indexer_logits(const IndexerProblem& p, Call& call) {
  if (call.dry_run) return;
  for (int64_t token = 0; token < p.out.rows; ++token) {
    const int64_t sequence = token / p.queries;
    const KeyRange range = p.range_of(sequence, token % p.queries);
    const int64_t first = p.fill_unused ? 0 : range.first - range.origin;
    const int64_t end = p.fill_unused ? p.out.cols : range.end - range.origin;
    Query query(p, token);
    for_each_run(0, token, token + 1, first, end, [&](const Run& run) {
      float logits[kLongestRun];
      for (int64_t i = 0, col = run.col; i < run.count; ++i, ++col) {
        logits[i] = range.holds_column(col) ? query.score(p.place_of(sequence, range.origin + col))
                                            : -INFINITY;
      }
      store(p.out, run, logits);
    });
  }
}

}  // namespace gk::cpu
