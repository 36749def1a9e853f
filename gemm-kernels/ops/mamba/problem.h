// Checked calls of state-space layers, and the formulas that the back ends share.
#pragma once

#include "core/activation.h"
#include "core/call.h"
#include "ops/mamba/array.h"

namespace gk::mamba {

GK_HOST_DEVICE float silu(float x) { return x * sigmoid(x); }

GK_HOST_DEVICE float silu_slope(float x) {
  const float gate = sigmoid(x);
  return gate * fmaf(x, 1.0f - gate, 1.0f);
}

inline constexpr int kMostTaps = 4;

// Axes are (batch, channel, token). The weight's are (-, channel, tap), the bias' (-, channel).
struct ConvInputs {
  int64_t batch, channels, tokens;
  int width;
  bool has_silu;
  Array x, weight, bias, seq_idx, initial;

  // How many tokens before this one are of its sequence, as far as a filter could see.
  GK_HOST_DEVICE int reach(int64_t row, int64_t token) const {
    int count = 0;
    while (count < width - 1 && !starts_sequence(seq_idx, row, token - count)) ++count;
    return count;
  }
};

struct Conv {
  ConvInputs in;
  Array out, final;
};

struct ConvBackward {
  ConvInputs in;
  Array d_out, d_final, d_x, d_weight, d_bias, d_initial;
};

struct ConvUpdate {
  ConvInputs in;
  Array out, state, positions;
  int64_t length;
  Slots slots;

  // Where the state's oldest token lies.
  GK_HOST_DEVICE int64_t oldest(int64_t row) const {
    return positions.present() ? (positions.index_at(row) % length + length) % length : 0;
  }
};

// From dt plus its bias to the size of a step.
struct StepRule {
  bool softplus;
  float least, most;

  GK_HOST_DEVICE float unlimited(float dt) const {
    return softplus && dt <= 20.0f ? log1pf(two_to_the(kLog2E * dt)) : dt;
  }
  GK_HOST_DEVICE float step(float dt) const {
    return at_most(at_least(unlimited(dt), least), most);
  }
  GK_HOST_DEVICE float slope(float dt) const {
    const float size = unlimited(dt);
    return size < least || size > most ? 0.0f : softplus ? sigmoid(dt) : 1.0f;
  }
};

// Both scans in one form. Mamba's channels become one head for each group.
struct ScanInputs {
  int64_t batch, tokens, heads, channels, size;  // `channels` of a head, `size` of their states
  int64_t b_groups, c_groups, heads_per_b, heads_per_c;
  bool decays_by_head;  // dt, its bias and A are the same for a head's channels and states
  StepRule rule;
  Array x, dt, z, D, dt_bias;  // (batch, token, head, channel)
  Array B, C;                  // (batch, token, group, state)
  Array A, initial;            // (batch, head, channel, state)
  Array seq_idx;
};

struct TokenRange {
  int64_t batch, begin, end;
  bool has_initial;
};

// With `bounds`, each run is one range of the only row's tokens; there is then no `out`, and no
// `seq_idx`. Otherwise a run is a row. `final` has a state for each run.
struct Scan {
  ScanInputs in;
  Array out, final, bounds;
  int64_t runs;

  GK_HOST_DEVICE TokenRange range(int64_t run) const {
    if (!bounds.present()) return {run, 0, in.tokens, in.initial.present()};
    const int64_t begin = smaller(larger<int64_t>(bounds.index_at(run), 0), in.tokens);
    const int64_t end = smaller(larger(bounds.index_at(run + 1), begin), in.tokens);
    return {0, begin, end, in.initial.present() && run == 0};
  }
};

struct ScanBackward {
  ScanInputs in;
  Array d_out, d_final, d_x, d_dt, d_A, d_B, d_C, d_D, d_z, d_dt_bias, d_initial;
};

struct StateUpdate {
  ScanInputs in;  // of one token; `initial` is the pool of states
  Array out;
  Slots slots;
};

// Axes are (batch, row, group, column).
struct NormInputs {
  int64_t batch, rows, groups, size;
  float eps;
  bool gates_input, gates_output;
  Array x, weight, bias, z;
};

struct Norm {
  NormInputs in;
  Array out;
};

struct NormBackward {
  NormInputs in;
  Array d_out, d_x, d_weight, d_bias, d_z;
};

}  // namespace gk::mamba

// Each takes any sizes, zero too.
#define GK_MAMBA_OPERATIONS                                                  \
  void causal_conv(const mamba::Conv& problem, Call& call);                  \
  void causal_conv_backward(const mamba::ConvBackward& problem, Call& call); \
  void causal_conv_update(const mamba::ConvUpdate& problem, Call& call);     \
  void scan(const mamba::Scan& problem, Call& call);                         \
  void scan_backward(const mamba::ScanBackward& problem, Call& call);        \
  void state_update(const mamba::StateUpdate& problem, Call& call);          \
  void gated_norm(const mamba::Norm& problem, Call& call);                   \
  void gated_norm_backward(const mamba::NormBackward& problem, Call& call);

namespace gk::cpu {
GK_MAMBA_OPERATIONS
}
namespace gk::cuda {
GK_MAMBA_OPERATIONS
}
#undef GK_MAMBA_OPERATIONS
