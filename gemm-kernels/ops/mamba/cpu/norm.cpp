// The reference of the gated norm.
#include "ops/mamba/cpu/arrays.h"

namespace gk::cpu {
namespace {

// One group of one row.
struct Group {
  std::vector<float> x, z, weight, bias, unit;
  float factor;

  Group(const mamba::NormInputs& in, const Extent& at)
      : x(in.size), z(x), weight(x), bias(x), unit(x) {
    get(in.x, at, in.size, x.data());
    get(in.z, at, in.size, z.data());
    get(in.weight, at, in.size, weight.data());
    get(in.bias, at, in.size, bias.data());
    double squares = 0;
    for (int64_t i = 0; i < in.size; ++i) {
      unit[i] = in.gates_input ? x[i] * mamba::silu(z[i]) : x[i];
      squares += double{unit[i]} * unit[i];
    }
    factor = 1 / std::sqrt(squares / in.size + in.eps);
    for (float& value : unit) value *= factor;
  }

  float normed(int64_t i) const { return unit[i] * weight[i] + bias[i]; }
};

template <class Visit>
void for_each_group(const mamba::NormInputs& in, Visit visit) {
  for (int64_t b = 0; b < in.batch; ++b) {
    for (int64_t row = 0; row < in.rows; ++row) {
      for (int64_t g = 0; g < in.groups; ++g) visit(Group(in, {b, row, g}), Extent{b, row, g});
    }
  }
}

}  // namespace

void gated_norm(const mamba::Norm& problem, Call& call) {
  if (call.dry_run) return;
  const mamba::NormInputs& in = problem.in;
  for_each_group(in, [&](const Group& group, Extent at) {
    for (int64_t& i = at[3]; i < in.size; ++i) {
      put(problem.out, at, group.normed(i) * (in.gates_output ? mamba::silu(group.z[i]) : 1.0f));
    }
  });
}

void gated_norm_backward(const mamba::NormBackward& problem, Call& call) {
  if (call.dry_run) return;
  const mamba::NormInputs& in = problem.in;
  const Extent sizes{in.batch, in.rows, in.groups, in.size};
  Sums d_weight(problem.d_weight, sizes), d_bias(problem.d_bias, sizes);
  for_each_group(in, [&](const Group& group, Extent at) {
    std::vector<float> d_unit(in.size);
    double along = 0;
    int64_t& i = at[3];
    for (i = 0; i < in.size; ++i) {
      float d_normed = get(problem.d_out, at);
      if (in.gates_output) {
        put(problem.d_z, at, d_normed * group.normed(i) * mamba::silu_slope(group.z[i]));
        d_normed *= mamba::silu(group.z[i]);
      }
      d_weight[at] += d_normed * group.unit[i];
      d_bias[at] += d_normed;
      d_unit[i] = d_normed * group.weight[i];
      along += d_unit[i] * group.unit[i];
    }
    for (i = 0; i < in.size; ++i) {
      float d_x = group.factor * (d_unit[i] - group.unit[i] * along / in.size);
      if (in.gates_input) {
        put(problem.d_z, at, d_x * group.x[i] * mamba::silu_slope(group.z[i]));
        d_x *= mamba::silu(group.z[i]);
      }
      put(problem.d_x, at, d_x);
    }
  });
  d_weight.write();
  d_bias.write();
}

}  // namespace gk::cpu
