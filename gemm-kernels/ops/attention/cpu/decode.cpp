#include <cmath>
#include <numeric>

#include "ops/attention/cpu/heads.h"

namespace gk::cpu {
namespace {

void attend(const PagedAttentionProblem& p, int64_t token, int64_t head) {
  const auto [sequence, position] = p.sequences.standing_of(token);
  const auto [first, end] = p.seen_from(position);
  const int64_t kv_head = p.kv_head(head);
  const double scale = double(p.scale) * number(p.k.scales, kv_head, 1.0f);
  Values q, row;
  read(p.q.head_of(token, head), q);
  SoftMean mean(p.out.size());
  mean.add(number(p.sinks, head, -INFINITY));
  for (int64_t key = first; key < end; ++key) {
    const int64_t slot = p.sequences.slot_of(sequence, key);
    if (slot < 0) continue;
    read(p.k.values.head_of(slot, kv_head), row);
    double logit = scale * std::inner_product(q.begin(), q.end(), row.begin(), 0.0);
    if (p.softcap > 0) logit = p.softcap * std::tanh(logit / p.softcap);
    mean.add(logit, read(p.v.values.head_of(slot, kv_head), row));
  }
  mean.write(p.out, p.lse, token, head, number(p.v.scales, kv_head, 1.0f));
}

void normalize(const RopeProblem& p, const Matrix& weight, Values& head) {
  if (!weight.present()) return;
  double squares = 0;
  for (const double value : head) squares += value * value;
  const double factor = 1 / std::sqrt(squares / head.size() + p.eps);
  Values weights;
  read(weight, weights);
  for (size_t i = 0; i < head.size(); ++i) head[i] *= factor * (weights[i] + p.weight_offset);
}

void rotate(const Rotation& how, int64_t position, Values& head) {
  const int64_t pairs = how.cos.cols;
  Values cos(pairs, NAN), sin(pairs, NAN);
  if (how.has(position)) {
    load(how.cos, {0, position, 0, pairs}, cos.data());
    load(how.sin, {0, position, 0, pairs}, sin.data());
  }
  for (int64_t i = 0; i < pairs; ++i) {
    float &first = head[how.interleaved ? 2 * i : i],
          &second = head[how.interleaved ? 2 * i + 1 : pairs + i];
    const double x = first, y = second;
    first = x * cos[i] - y * sin[i];
    second = y * cos[i] + x * sin[i];
  }
}

void store_head(const Cache& cache, int64_t slot, int64_t head, Values& row) {
  const float scale = number(cache.scales, head, 1.0f);
  for (float& value : row) value = cache.stored(value, scale);
  store(cache.values.head_of(slot, head), {0, 0, 0, cache.values.size()}, row.data());
}

void prepare_token(const RopeProblem& p, int64_t token) {
  const AppendProblem& append = p.append;
  const Tokens& positions = p.rotation.positions;
  Sequences::Standing standing = {0, token % p.tokens().first.batches};
  if (append.k.present()) standing = append.sequences.standing_of(token);
  const int64_t position =
      positions.present() ? load_index(positions.head_of(token, 0), 0, 0) : standing.position;
  Values row;
  const auto prepare = [&](const Tokens& given, int64_t head, const Matrix& weight) {
    read(given.head_of(token, head), row);
    normalize(p, weight, row);
    rotate(p.rotation, position, row);
  };
  for (int64_t head = 0; head < p.q.heads(); ++head) {
    prepare(p.q, head, p.norm_weights[0]);
    store(p.out.head_of(token, head), {0, 0, 0, p.out.size()}, row.data());
  }
  const int64_t slot = append.sequences.slot_of(standing.sequence, standing.position);
  for (int64_t head = 0; slot >= 0 && head < append.k.heads(); ++head) {
    prepare(append.k, head, p.norm_weights[1]);
    store_head(append.k_cache, slot, head, row);
    if (!append.v.present()) continue;
    read(append.v.head_of(token, head), row);
    store_head(append.v_cache, slot, head, row);
  }
}

}  // namespace

void paged_attention(const PagedAttentionProblem& problem, Call& call) {
  if (call.dry_run) return;
  for (int64_t token = 0; token < problem.q.count(); ++token) {
    for (int64_t head = 0; head < problem.q.heads(); ++head) attend(problem, token, head);
  }
}

void rope(const RopeProblem& problem, Call& call) {
  if (call.dry_run) return;
  for (int64_t token = 0; token < problem.tokens().count(); ++token) prepare_token(problem, token);
}

void merge_attention(const MergeProblem& p, Call& call) {
  if (call.dry_run) return;
  Values row;
  for (int64_t token = 0; token < p.out.count(); ++token) {
    for (int64_t head = 0; head < p.out.heads(); ++head) {
      SoftMean mean(p.out.size());
      for (int64_t part = 0; part < p.parts; ++part) {
        mean.add(number(p.lses.head_of(token, head, part * p.lse_stride), 0, 0.0f),
                 read(p.outputs.head_of(token, head, part * p.output_stride), row));
      }
      mean.write(p.out, p.lse, token, head);
    }
  }
}

}  // namespace gk::cpu
