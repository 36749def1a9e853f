// The reference. Long sums are in fp64.
#include <algorithm>
#include <vector>

#include "core/rows.h"
#include "ops/mhc/gates.h"

namespace gk::cpu {
namespace {

using namespace mhc;

// One batch of a matrix, in fp32.
class Batch {
 public:
  explicit Batch(const Matrix& matrix) : matrix_(matrix), values_(matrix.rows * matrix.cols) {}
  Batch(const Matrix& matrix, int64_t batch) : Batch(matrix) {
    each_run(batch, [&](const Run& run, float* values) { load(matrix_, run, values); });
  }

  float* operator[](int64_t row) { return values_.data() + row * matrix_.cols; }

  void store_as(int64_t batch) {
    each_run(batch, [&](const Run& run, float* values) { store(matrix_, run, values); });
  }

 private:
  template <class Visit>
  void each_run(int64_t batch, Visit visit) {
    for_each_run(batch, 0, matrix_.rows, 0, matrix_.cols,
                 [&](const Run& run) { visit(run, (*this)[run.row] + run.col); });
  }

  const Matrix& matrix_;
  std::vector<float> values_;
};

std::vector<Batch> each_batch(const Matrix& matrix) {
  std::vector<Batch> batches;
  for (int64_t batch = 0; batch < matrix.batches; ++batch) batches.emplace_back(matrix, batch);
  return batches;
}

GateWeights weights_of(const Gating& gating) {
  GateWeights weights;
  load(gating.base, {0, 0, 0, kMixes}, weights.values);
  load(gating.scale, {0, 0, 0, kGroups}, weights.values + kMixes);
  return weights;
}

double dot(const float* a, const float* b, int64_t count) {
  double sum = 0.0;
  for (int64_t i = 0; i < count; ++i) sum += double(a[i]) * b[i];
  return sum;
}

template <class Sum>
void add_multiple(Sum* sums, float factor, const float* values, int64_t count) {
  for (int64_t i = 0; i < count; ++i) sums[i] += Sum(factor) * values[i];
}

}  // namespace

void mhc_pre(const PreProblem& p, Call& call) {
  if (call.dry_run) return;
  const int64_t cols = p.streams.cols;
  const GateWeights weights = weights_of(p.gating);
  std::vector<Batch> fn = each_batch(p.fn);
  for (int64_t token = 0; token < p.streams.batches; ++token) {
    Batch streams(p.streams, token), x(p.x);
    double wide_sums[kSaved] = {};
    for (int i = 0; i < kStreams; ++i) {
      wide_sums[0] += dot(streams[i], streams[i], cols);
      for (int mix = 0; mix < kMixes; ++mix)
        wide_sums[1 + mix] += dot(streams[i], fn[i][mix], cols);
    }
    float sums[kSaved];
    std::copy_n(wide_sums, kSaved, sums);
    write_gates(p, weights, token, sums);
    const float factor = norm_factor(sums[0], cols, p.norm_eps);
    for (int i = 0; i < kStreams; ++i) {
      const float pre = pre_gate(weights.logit(i, sums[1 + i] * factor), p.gating.eps);
      add_multiple(x[0], pre, streams[i], cols);
    }
    x.store_as(token);
  }
}

void mhc_post(const PostProblem& p, Call& call) {
  if (call.dry_run) return;
  for (int64_t token = 0; token < p.streams.batches; ++token) {
    Batch y(p.y, token), streams(p.streams, token), post(p.post, token), comb(p.comb, token);
    Batch out(p.out);
    for (int j = 0; j < kStreams; ++j) {
      add_multiple(out[j], post[0][j], y[0], p.y.cols);
      for (int i = 0; i < kStreams; ++i) add_multiple(out[j], comb[i][j], streams[i], p.y.cols);
    }
    out.store_as(token);
  }
}

void mhc_pre_backward(const PreBackwardProblem& p, Call& call) {
  if (call.dry_run) return;
  const int64_t cols = p.streams.cols;
  const GateWeights weights = weights_of(p.gating);
  std::vector<Batch> fn = each_batch(p.fn);
  std::vector<float> divisors(divisor_count(p.gating.rounds));
  std::vector<double> of_fn(kStreams * kMixes * cols), of_weights(GateWeights::kCount);
  for (int64_t token = 0; token < p.streams.batches; ++token) {
    Batch streams(p.streams, token), grad_x(p.grad_x, token), grad_streams(p.grad_streams);
    float of_pre[kStreams];
    for (int i = 0; i < kStreams; ++i) of_pre[i] = dot(streams[i], grad_x[0], cols);
    const auto [terms, share] = through_gates(p, weights, token, of_pre, divisors.data(), 1);
    add_multiple(of_weights.data(), 1.0f, share.values, GateWeights::kCount);
    for (int i = 0; i < kStreams; ++i) {
      add_multiple(grad_streams[i], terms.pre[i], grad_x[0], cols);
      add_multiple(grad_streams[i], terms.of_norm, streams[i], cols);
      for (int mix = 0; mix < kMixes; ++mix) {
        const float factor = terms.of_products[mix];
        add_multiple(grad_streams[i], factor, fn[i][mix], cols);
        add_multiple(of_fn.data() + (i * kMixes + mix) * cols, factor, streams[i], cols);
      }
    }
    grad_streams.store_as(token);
  }
  const auto write = [](const Matrix& matrix, int64_t batch, const double* sums) {
    Batch rounded(matrix);
    std::copy_n(sums, matrix.rows * matrix.cols, rounded[0]);
    rounded.store_as(batch);
  };
  for (int i = 0; i < kStreams; ++i) write(p.grad_fn, i, of_fn.data() + i * kMixes * cols);
  write(p.grad_base, 0, of_weights.data());
  write(p.grad_scale, 0, of_weights.data() + kMixes);
}

void mhc_post_backward(const PostBackwardProblem& p, Call& call) {
  if (call.dry_run) return;
  const int64_t cols = p.streams.cols;
  for (int64_t token = 0; token < p.streams.batches; ++token) {
    Batch y(p.y, token), streams(p.streams, token), post(p.post, token), comb(p.comb, token);
    Batch grad_out(p.grad_out, token), grad_y(p.grad_y), grad_streams(p.grad_streams);
    Batch grad_post(p.grad_post), grad_comb(p.grad_comb);
    for (int j = 0; j < kStreams; ++j) {
      add_multiple(grad_y[0], post[0][j], grad_out[j], cols);
      grad_post[0][j] = dot(y[0], grad_out[j], cols);
      for (int i = 0; i < kStreams; ++i) {
        add_multiple(grad_streams[i], comb[i][j], grad_out[j], cols);
        grad_comb[i][j] = dot(streams[i], grad_out[j], cols);
      }
    }
    for (Batch* result : {&grad_y, &grad_streams, &grad_post, &grad_comb}) result->store_as(token);
  }
}

}  // namespace gk::cpu
