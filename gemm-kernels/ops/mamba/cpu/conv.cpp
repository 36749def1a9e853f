// The reference of the causal convolution.
#include "ops/mamba/cpu/arrays.h"

namespace gk::cpu {
namespace {

// One channel of one row. Token t lies at t + history, after those that came before the first.
struct Line {
  const mamba::ConvInputs& in;
  int64_t row;
  int history;
  float taps[mamba::kMostTaps], bias;
  std::vector<float> x;

  Line(const mamba::ConvInputs& in, int64_t row, int64_t channel)
      : in(in),
        row(row),
        history(in.width - 1),
        bias(get(in.bias, {0, channel})),
        x(in.tokens + history) {
    for (int k = 0; k < in.width; ++k) taps[k] = get(in.weight, {0, channel, k});
    for (int k = 0; k < history; ++k) x[k] = get(in.initial, {row, channel, k});
    for (int64_t t = 0; t < in.tokens; ++t) x[t + history] = get(in.x, {row, channel, t});
  }

  int first_tap(int64_t t) const { return history - in.reach(row, t); }
  // The final state's earlier places hold tokens of other sequences.
  int first_kept() const { return larger(first_tap(in.tokens - 1) - 1, 0); }

  float sum(int64_t t) const {
    float total = bias;
    for (int k = first_tap(t); k < in.width; ++k) total = fmaf(taps[k], x[t + k], total);
    return total;
  }

  void write(const Array& out, int64_t channel) const {
    for (int64_t t = 0; t < in.tokens; ++t) {
      put(out, {row, channel, t}, in.has_silu ? mamba::silu(sum(t)) : sum(t));
    }
  }
};

}  // namespace

void causal_conv(const mamba::Conv& problem, Call& call) {
  if (call.dry_run) return;
  const mamba::ConvInputs& in = problem.in;
  for (int64_t b = 0; b < in.batch; ++b) {
    for (int64_t c = 0; c < in.channels; ++c) {
      const Line line(in, b, c);
      line.write(problem.out, c);
      for (int k = 0; k < line.history; ++k) {
        put(problem.final, {b, c, k}, k < line.first_kept() ? 0.0f : line.x[in.tokens + k]);
      }
    }
  }
}

void causal_conv_backward(const mamba::ConvBackward& problem, Call& call) {
  if (call.dry_run) return;
  const mamba::ConvInputs& in = problem.in;
  const Extent sizes{in.batch, in.channels, in.width, 1};
  Sums d_weight(problem.d_weight, sizes), d_bias(problem.d_bias, sizes);
  for (int64_t b = 0; b < in.batch; ++b) {
    for (int64_t c = 0; c < in.channels; ++c) {
      const Line line(in, b, c);
      std::vector<float> d_x(line.x.size());
      for (int k = line.first_kept(); k < line.history; ++k) {
        d_x[in.tokens + k] = get(problem.d_final, {b, c, k});
      }
      for (int64_t t = 0; t < in.tokens; ++t) {
        float d_sum = get(problem.d_out, {b, c, t});
        if (in.has_silu) d_sum *= mamba::silu_slope(line.sum(t));
        d_bias[{b, c}] += d_sum;
        for (int k = line.first_tap(t); k < in.width; ++k) {
          d_weight[{b, c, k}] += d_sum * line.x[t + k];
          d_x[t + k] += d_sum * line.taps[k];
        }
      }
      for (int k = 0; k < line.history; ++k) put(problem.d_initial, {b, c, k}, d_x[k]);
      for (int64_t t = 0; t < in.tokens; ++t) put(problem.d_x, {b, c, t}, d_x[t + line.history]);
    }
  }
  d_weight.write();
  d_bias.write();
}

void causal_conv_update(const mamba::ConvUpdate& problem, Call& call) {
  if (call.dry_run) return;
  const mamba::ConvInputs& in = problem.in;
  const int64_t length = problem.length;
  for (int64_t b = 0; b < in.batch; ++b) {
    const int64_t slot = problem.slots.of(b), oldest = problem.oldest(b);
    const int64_t next_oldest = problem.positions.present() ? oldest + in.tokens : 0;
    for (int64_t c = 0; c < in.channels; ++c) {
      if (slot < 0) {
        for (int64_t t = 0; t < in.tokens; ++t) put(problem.out, {b, c, t}, 0.0f);
        continue;
      }
      Line line(in, b, c);
      std::vector<float> all(length);
      for (int64_t i = 0; i < length; ++i) {
        all[i] = get(problem.state, {slot, c, (oldest + i) % length});
      }
      std::copy(all.end() - line.history, all.end(), line.x.begin());
      line.write(problem.out, c);
      all.insert(all.end(), line.x.begin() + line.history, line.x.end());
      for (int64_t i = 0; i < length; ++i) {
        put(problem.state, {slot, c, (next_oldest + i) % length}, all[in.tokens + i]);
      }
    }
  }
}

}  // namespace gk::cpu
