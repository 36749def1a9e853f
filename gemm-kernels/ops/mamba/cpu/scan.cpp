// The reference of both scans and the state update: the plain recurrence, a channel at a time.
#include "ops/mamba/cpu/arrays.h"

namespace gk::cpu {
namespace {

using Floats = std::vector<float>;

// B and C for one head, over a range of tokens.
struct Head {
  const mamba::ScanInputs& in;
  mamba::TokenRange range;
  int64_t head;
  Floats b_rows, c_rows;

  Head(const mamba::ScanInputs& in, const mamba::TokenRange& range, int64_t head)
      : in(in),
        range(range),
        head(head),
        b_rows((range.end - range.begin) * in.size),
        c_rows(b_rows.size()) {
    for (int64_t t = range.begin; t < range.end; ++t) {
      get(in.B, {range.batch, t, head / in.heads_per_b}, in.size, b_rows.data() + row(t));
      get(in.C, {range.batch, t, head / in.heads_per_c}, in.size, c_rows.data() + row(t));
    }
  }

  int64_t row(int64_t t) const { return (t - range.begin) * in.size; }
};

class Channel {
 public:
  Floats rates, decays, state;
  float x = 0, dt = 0, step = 0;

  Channel(const Head& head, int64_t channel)
      : rates(head.in.size),
        decays(rates),
        state(rates),
        head_(head),
        in_(head.in),
        channel_(channel) {
    get(in_.A, {0, head.head, channel}, in_.size, rates.data());
  }

  Extent at(int64_t t) const { return {head_.range.batch, t, head_.head, channel_}; }
  void load_state(const Array& from, int64_t slot) {
    get(from, {slot, head_.head, channel_}, in_.size, state.data());
  }
  void store_state(const Array& to, int64_t slot) const {
    put(to, {slot, head_.head, channel_}, in_.size, state.data());
  }

  void read_token(int64_t t) {
    x = get(in_.x, at(t));
    dt = get(in_.dt, at(t)) + get(in_.dt_bias, at(t));
    step = in_.rule.step(dt);
    for (int64_t n = 0; n < in_.size; ++n) {
      decays[n] = n > 0 && in_.decays_by_head ? decays[0] : expf(step * rates[n]);
    }
  }

  // Returns the token's result before its gate.
  float advance(int64_t t) {
    read_token(t);
    if (starts_sequence(in_.seq_idx, head_.range.batch, t)) state.assign(in_.size, 0.0f);
    float y = 0;
    for (int64_t n = 0, row = head_.row(t); n < in_.size; ++n) {
      state[n] = decays[n] * state[n] + step * x * head_.b_rows[row + n];
      y += state[n] * head_.c_rows[row + n];
    }
    return in_.D.present() ? y + get(in_.D, at(t)) * x : y;
  }

  void run(const Array& out) {
    for (int64_t t = head_.range.begin; t < head_.range.end; ++t) {
      const float y = advance(t);
      put(out, at(t), in_.z.present() ? y * mamba::silu(get(in_.z, at(t))) : y);
    }
  }

 private:
  const Head& head_;
  const mamba::ScanInputs& in_;
  int64_t channel_;
};

class Gradients {
 public:
  explicit Gradients(const mamba::ScanBackward& problem)
      : p_(problem),
        in_(problem.in),
        d_dt_(p_.d_dt, by_token()),
        d_bias_(p_.d_dt_bias, by_token()),
        d_skip_(p_.d_D, by_token()),
        d_rates_(p_.d_A, {in_.batch, in_.heads, in_.channels, in_.size}),
        d_b_(p_.d_B, {in_.batch, in_.tokens, in_.b_groups, in_.size}),
        d_c_(p_.d_C, {in_.batch, in_.tokens, in_.c_groups, in_.size}) {}

  void add(const Head& head, int64_t index) {
    const int64_t b = head.range.batch, h = head.head, size = in_.size;
    const int64_t b_group = h / in_.heads_per_b, c_group = h / in_.heads_per_c;
    Channel channel(head, index);
    channel.load_state(in_.initial, b);
    Floats states = channel.state, ungated(in_.tokens), d_state(size);
    for (int64_t t = 0; t < in_.tokens; ++t) {
      ungated[t] = channel.advance(t);
      states.insert(states.end(), channel.state.begin(), channel.state.end());
    }
    get(p_.d_final, {b, h, index}, size, d_state.data());
    for (int64_t t = in_.tokens - 1; t >= 0; --t) {
      const Extent at = channel.at(t);
      const bool starts = starts_sequence(in_.seq_idx, b, t);
      channel.read_token(t);
      float d_y = get(p_.d_out, at), d_input = 0, d_step = 0;
      if (in_.z.present()) {
        put(p_.d_z, at, d_y * ungated[t] * mamba::silu_slope(get(in_.z, at)));
        d_y *= mamba::silu(get(in_.z, at));
      }
      for (int64_t n = 0, row = t * size; n < size; ++n) {
        d_state[n] += d_y * head.c_rows[row + n];
        d_c_[{b, t, c_group, n}] += d_y * states[row + size + n];
        d_b_[{b, t, b_group, n}] += d_state[n] * channel.step * channel.x;
        d_input += d_state[n] * head.b_rows[row + n];
        d_state[n] = starts ? 0.0f : d_state[n] * channel.decays[n];
        const float d_exponent = starts ? 0.0f : d_state[n] * states[row + n];
        d_rates_[{b, h, index, n}] += d_exponent * channel.step;
        d_step += d_exponent * channel.rates[n];
      }
      const float d_dt = (d_step + d_input * channel.x) * in_.rule.slope(channel.dt);
      put(p_.d_x, at, d_input * channel.step + d_y * get(in_.D, at));
      d_dt_[at] += d_dt;
      d_bias_[at] += d_dt;
      d_skip_[at] += d_y * channel.x;
    }
    put(p_.d_initial, {b, h, index}, size, d_state.data());
  }

  void write() const {
    for (const Sums* sums : {&d_dt_, &d_bias_, &d_skip_, &d_rates_, &d_b_, &d_c_}) sums->write();
  }

 private:
  Extent by_token() const { return {in_.batch, in_.tokens, in_.heads, in_.channels}; }

  const mamba::ScanBackward& p_;
  const mamba::ScanInputs& in_;
  Sums d_dt_, d_bias_, d_skip_, d_rates_, d_b_, d_c_;
};

}  // namespace

void scan(const mamba::Scan& problem, Call& call) {
  if (call.dry_run) return;
  const mamba::ScanInputs& in = problem.in;
  for (int64_t run = 0; run < problem.runs; ++run) {
    for (int64_t h = 0; h < in.heads; ++h) {
      const Head head(in, problem.range(run), h);
      for (int64_t p = 0; p < in.channels; ++p) {
        Channel channel(head, p);
        if (head.range.has_initial) channel.load_state(in.initial, head.range.batch);
        channel.run(problem.out);
        channel.store_state(problem.final, run);
      }
    }
  }
}

void scan_backward(const mamba::ScanBackward& problem, Call& call) {
  if (call.dry_run) return;
  const mamba::ScanInputs& in = problem.in;
  Gradients gradients(problem);
  for (int64_t b = 0; b < in.batch; ++b) {
    for (int64_t h = 0; h < in.heads; ++h) {
      const Head head(in, {b, 0, in.tokens, true}, h);
      for (int64_t p = 0; p < in.channels; ++p) gradients.add(head, p);
    }
  }
  gradients.write();
}

void state_update(const mamba::StateUpdate& problem, Call& call) {
  if (call.dry_run) return;
  const mamba::ScanInputs& in = problem.in;
  for (int64_t b = 0; b < in.batch; ++b) {
    const int64_t slot = problem.slots.of(b);
    for (int64_t h = 0; h < in.heads; ++h) {
      const Head head(in, {b, 0, 1, true}, h);
      for (int64_t p = 0; p < in.channels; ++p) {
        Channel channel(head, p);
        if (slot < 0) {
          put(problem.out, channel.at(0), 0.0f);
          continue;
        }
        channel.load_state(in.initial, slot);
        channel.run(problem.out);
        channel.store_state(in.initial, slot);
      }
    }
  }
}

}  // namespace gk::cpu
