#include "ops/attention/attention.h"

#include <numeric>

#include "ops/attention/cpu/heads.h"

namespace gk::cpu {
namespace {

using Sums = std::vector<double>;

double dot(const Values& a, const Values& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

void add(Sums& sums, double factor, const Values& values) {
  for (size_t i = 0; i < sums.size(); ++i) sums[i] += factor * values[i];
}

int64_t token_of(const Tokens& all, const TokenSpan& span, int64_t index) {
  return span.outer * all.first.batches + span.first + index;
}

void write(const Tokens& all, int64_t token, int64_t head, const Sums& sums) {
  const Values values(sums.begin(), sums.end());
  store(all.head_of(token, head), {0, 0, 0, all.size()}, values.data());
}

// One KV head of one sequence.
struct Context {
  const AttentionProblem& p;
  const int64_t sequence, kv_head;
  const TokenSpan queries = p.queries_of(sequence), span = p.keys_of(sequence);
  const std::vector<Values> keys = rows_of(p.k), values = rows_of(p.v);

  std::vector<Values> rows_of(const Tokens& all) const {
    std::vector<Values> rows(span.count, Values(all.size()));
    for (int64_t key = 0; key < span.count; ++key) {
      int64_t token = token_of(all, span, key);
      if (p.page_table.present()) {
        const int64_t size = all.first.batches;
        token = p.page_of(sequence, key / size) * size + key % size;
      }
      if (token >= 0) read(all.head_of(token, kv_head), rows[key]);
    }
    return rows;
  }

  // `visit(query, token, head)`.
  template <class Visit>
  void for_each_query(Visit visit) const {
    for (int64_t head = kv_head * p.group(); head < (kv_head + 1) * p.group(); ++head) {
      for (int64_t query = 0; query < queries.count; ++query)
        visit(query, token_of(p.q, queries, query), head);
    }
  }

  // `visit(key, logit, its derivative by the product, whether it is kept)`, for those that are
  // seen.
  template <class Visit>
  void for_each_key(const Values& q, int64_t query, int64_t head, Visit visit) const {
    if (!p.is_real(sequence)) return;
    const int64_t own = query + span.count + p.keys_past_table(sequence) - queries.count;
    const double scale =
        double(p.scale) * number(p.q_scales, head, 1.0f) * number(p.k_scales, kv_head, 1.0f);
    float slope = 0.0f;
    if (p.slopes.present()) load(p.slopes, {0, sequence, head, 1}, &slope);
    const int64_t end = smaller(own + p.right + 1, span.count);
    for (int64_t key = larger<int64_t>(own - p.left, 0); key < end; ++key) {
      if (p.page_table.present() && p.page_of(sequence, key / p.k.first.batches) < 0) continue;
      if (p.block_mask.present() &&
          !p.shows_block(sequence, head, query / p.block_size, key / p.block_size)) {
        continue;
      }
      double logit = scale * dot(q, keys[key]), derivative = scale;
      if (p.softcap > 0) {
        const double bounded = std::tanh(logit / p.softcap);
        logit = p.softcap * bounded, derivative *= 1 - bounded * bounded;
      }
      visit(key, logit - double(slope) * std::abs(own - key), derivative,
            !p.seed.present() || p.dropout_of(sequence, head).keeps(query, key));
    }
  }
};

template <class Visit>
void for_each_context(const AttentionProblem& p, Visit visit) {
  for (int64_t sequence = p.first_sequence(); sequence < p.end_sequence(); ++sequence) {
    for (int64_t head = 0; head < p.k.heads(); ++head) visit(Context{p, sequence, head});
  }
}

}  // namespace

void attention(const AttentionProblem& p, Call& call) {
  if (call.dry_run) return;
  const Values dropped;
  Values q;
  for_each_context(p, [&](const Context& context) {
    context.for_each_query([&](int64_t query, int64_t token, int64_t head) {
      SoftMean mean(p.out.size());
      mean.add(number(p.sinks, head, -INFINITY));
      context.for_each_key(read(p.q.head_of(token, head), q), query, head,
                           [&](int64_t key, double logit, double, bool is_kept) {
                             mean.add(logit, is_kept ? context.values[key] : dropped);
                           });
      mean.write(p.out, p.lse, token, head,
                 p.kept_factor * number(p.v_scales, context.kv_head, 1.0f));
    });
  });
}

void attention_backward(const AttentionBackwardProblem& problem, Call& call) {
  if (call.dry_run) return;
  const AttentionProblem& p = problem.forward;
  Sums d_sinks(p.q.heads());
  Values q, out, d_out;
  for_each_context(p, [&](const Context& context) {
    std::vector<Sums> d_keys(context.span.count, Sums(p.k.size()));
    std::vector<Sums> d_values(context.span.count, Sums(p.v.size()));
    context.for_each_query([&](int64_t query, int64_t token, int64_t head) {
      const double lse = number(p.lse.head_of(token, head), 0, 0.0f);
      const auto weight_of = [&](double logit) {
        return lse == -INFINITY ? 0.0 : std::exp(logit - lse);
      };
      const double delta =
          dot(read(p.out.head_of(token, head), out),
              read(problem.d_out.head_of(token, head), d_out)) -
          number(problem.d_lse.present() ? problem.d_lse.head_of(token, head) : Matrix{}, 0, 0.0f);
      Sums d_query(p.q.size());
      context.for_each_key(
          read(p.q.head_of(token, head), q), query, head,
          [&](int64_t key, double logit, double derivative, bool is_kept) {
            const double weight = weight_of(logit), kept = is_kept ? p.kept_factor : 0.0;
            const double d_product =
                weight * (kept * dot(d_out, context.values[key]) - delta) * derivative;
            add(d_values[key], weight * kept, d_out);
            add(d_keys[key], d_product, q);
            add(d_query, d_product, context.keys[key]);
          });
      write(problem.d_q, token, head, d_query);
      d_sinks[head] -= weight_of(number(p.sinks, head, -INFINITY)) * delta;
    });
    for (int64_t key = 0; key < context.span.count; ++key) {
      const int64_t token = token_of(p.k, context.span, key);
      write(problem.d_k, token, context.kv_head, d_keys[key]);
      write(problem.d_v, token, context.kv_head, d_values[key]);
    }
  });
  const Values rounded(d_sinks.begin(), d_sinks.end());
  if (problem.d_sinks.present()) store(problem.d_sinks, {0, 0, 0, p.q.heads()}, rounded.data());
}

}  // namespace gk::cpu
