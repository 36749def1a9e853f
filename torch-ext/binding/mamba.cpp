// The ops of gemm_kernels/_mamba/. An op's results cannot be None, so Python passes an empty tensor
// for one that is not wanted.
#include "library.h"

namespace gk::binding {
namespace {

View if_wanted(bool wanted, const char* name, const Tensor& result) {
  return wanted ? View(name, result) : View();
}

struct ConvInputs {
  View x, weight, bias, seq_idx, initial;
  gk_conv_inputs inputs;

  ConvInputs(const Tensor& x_, const Tensor& weight_, const MaybeTensor& bias_,
             const MaybeTensor& seq_idx_, const MaybeTensor& initial_, Mode mode)
      : x("x", x_),
        weight("weight", weight_),
        bias("bias", bias_),
        seq_idx("seq_idx", seq_idx_),
        initial("initial_states", initial_),
        inputs{sizeof inputs, x, weight, bias, seq_idx, initial, mode.function()} {}
};

void causal_conv(const Tensor& out, const Tensor& final_states, const Tensor& x,
                 const Tensor& weight, const MaybeTensor& bias, const MaybeTensor& seq_idx,
                 const MaybeTensor& initial, int64_t flags) {
  const Mode mode{flags};
  const ConvInputs in(x, weight, bias, seq_idx, initial, mode);
  invoke(gk_causal_conv, gk_causal_conv_workspace_size,
         {.inputs = &in.inputs,
          .out = View("out", out),
          .final_states = if_wanted(mode.has(0), "final_states", final_states)},
         {}, in.x);
}

void causal_conv_backward(const Tensor& d_x, const Tensor& d_weight, const Tensor& d_bias,
                          const Tensor& d_initial, const Tensor& x, const Tensor& weight,
                          const MaybeTensor& bias, const MaybeTensor& seq_idx,
                          const MaybeTensor& initial, int64_t flags, const Tensor& d_out,
                          const MaybeTensor& d_final) {
  const ConvInputs in(x, weight, bias, seq_idx, initial, {flags});
  invoke(gk_causal_conv_backward, gk_causal_conv_backward_workspace_size,
         {.inputs = &in.inputs,
          .d_out = View("d_out", d_out),
          .d_final_states = View("d_final_states", d_final),
          .d_x = View("d_x", d_x),
          .d_weight = View("d_weight", d_weight),
          .d_bias = if_wanted(bias.has_value(), "d_bias", d_bias),
          .d_initial_states = if_wanted(initial.has_value(), "d_initial_states", d_initial)},
         {}, in.x);
}

void causal_conv_update(const Tensor& out, const Tensor& conv_state, const Tensor& x,
                        const Tensor& weight, const MaybeTensor& bias,
                        const MaybeTensor& cache_seqlens, const MaybeTensor& indices,
                        int64_t flags) {
  const View tokens("x", x);
  invoke(gk_causal_conv_update, gk_causal_conv_update_workspace_size,
         {.x = tokens,
          .conv_state = View("conv_state", conv_state),
          .weight = View("weight", weight),
          .bias = View("bias", bias),
          .out = View("out", out),
          .cache_seqlens = View("cache_seqlens", cache_seqlens),
          .conv_state_indices = View("conv_state_indices", indices),
          .activation = Mode{flags}.function()},
         {}, tokens);
}

struct ScanInputs {
  View x, dt, A, B, C, D, z, dt_bias, initial, seq_idx;
  float limit[2];
  Mode mode;

  gk_state_scan_inputs inputs() const {
    return {sizeof(gk_state_scan_inputs),
            x,
            dt,
            A,
            B,
            C,
            D,
            z,
            dt_bias,
            initial,
            seq_idx,
            limit,
            mode.has(0),
            mode.function()};
  }
};

#define SCAN_PARAMETERS                                                                  \
  const Tensor &x, const Tensor &dt, const Tensor &A, const Tensor &B, const Tensor &C,  \
      const MaybeTensor &D, const MaybeTensor &z, const MaybeTensor &dt_bias,            \
      const MaybeTensor &initial, const MaybeTensor &seq_idx, double least, double most, \
      int64_t flags
// clang-format off
#define SCAN_INPUTS                                                                          \
  ScanInputs{{"x", x}, {"dt", dt}, {"A", A}, {"B", B}, {"C", C}, {"D", D}, {"z", z},         \
             {"dt_bias", dt_bias}, {"initial_states", initial}, {"seq_idx", seq_idx},        \
             {float(least), float(most)}, {flags}}
// clang-format on

void scan(const Tensor& out, const Tensor& final_states, const Tensor& varlen_states,
          SCAN_PARAMETERS, const MaybeTensor& cu_seqlens) {
  const auto in = SCAN_INPUTS;
  const gk_state_scan_inputs inputs = in.inputs();
  invoke(gk_state_scan, gk_state_scan_workspace_size,
         {.inputs = &inputs,
          .out = View("out", out),
          .final_states = if_wanted(in.mode.has(1), "final_states", final_states),
          .cu_seqlens = View("cu_seqlens", cu_seqlens),
          .varlen_states = if_wanted(cu_seqlens.has_value(), "varlen_states", varlen_states)},
         {}, in.x);
}

void scan_backward(const Tensor& d_x, const Tensor& d_dt, const Tensor& d_A, const Tensor& d_B,
                   const Tensor& d_C, const Tensor& d_D, const Tensor& d_z, const Tensor& d_dt_bias,
                   const Tensor& d_initial, SCAN_PARAMETERS, const Tensor& d_out,
                   const MaybeTensor& d_final) {
  const auto in = SCAN_INPUTS;
  const gk_state_scan_inputs inputs = in.inputs();
  invoke(gk_state_scan_backward, gk_state_scan_backward_workspace_size,
         {.inputs = &inputs,
          .d_out = View("d_out", d_out),
          .d_final_states = View("d_final_states", d_final),
          .d_x = View("d_x", d_x),
          .d_dt = View("d_dt", d_dt),
          .d_A = View("d_A", d_A),
          .d_B = View("d_B", d_B),
          .d_C = View("d_C", d_C),
          .d_D = if_wanted(D.has_value(), "d_D", d_D),
          .d_z = if_wanted(z.has_value(), "d_z", d_z),
          .d_dt_bias = if_wanted(dt_bias.has_value(), "d_dt_bias", d_dt_bias),
          .d_initial_states = if_wanted(initial.has_value(), "d_initial_states", d_initial)},
         {}, in.x);
}

void state_update(const Tensor& out, const Tensor& state, const Tensor& x, const Tensor& dt,
                  const Tensor& A, const Tensor& B, const Tensor& C, const MaybeTensor& D,
                  const MaybeTensor& z, const MaybeTensor& dt_bias, const MaybeTensor& indices,
                  double least, double most, int64_t flags) {
  const View tokens("x", x);
  const float limit[2] = {float(least), float(most)};
  invoke(gk_state_update, gk_state_update_workspace_size,
         {.state = View("state", state),
          .x = tokens,
          .dt = View("dt", dt),
          .A = View("A", A),
          .B = View("B", B),
          .C = View("C", C),
          .out = View("out", out),
          .D = View("D", D),
          .z = View("z", z),
          .dt_bias = View("dt_bias", dt_bias),
          .state_batch_indices = View("state_batch_indices", indices),
          .dt_limit = limit,
          .dt_softplus = Mode{flags}.has(0)},
         {}, tokens);
}

struct NormInputs {
  View x, weight, bias, z;
  float eps;
  gk_gated_norm_inputs inputs;

  NormInputs(const Tensor& x_, const Tensor& weight_, const MaybeTensor& bias_,
             const MaybeTensor& z_, double eps_, int64_t group_size, Mode mode)
      : x("x", x_),
        weight("weight", weight_),
        bias("bias", bias_),
        z("z", z_),
        eps(eps_),
        inputs{sizeof inputs, x, weight, bias, z, &eps, group_size, mode.has(0)} {}
};

void gated_norm(const Tensor& out, const Tensor& x, const Tensor& weight, const MaybeTensor& bias,
                const MaybeTensor& z, double eps, int64_t group_size, int64_t flags) {
  const NormInputs in(x, weight, bias, z, eps, group_size, {flags});
  invoke(gk_gated_norm, gk_gated_norm_workspace_size,
         {.inputs = &in.inputs, .out = View("out", out)}, {}, in.x);
}

void gated_norm_backward(const Tensor& d_x, const Tensor& d_weight, const Tensor& d_bias,
                         const Tensor& d_z, const Tensor& x, const Tensor& weight,
                         const MaybeTensor& bias, const MaybeTensor& z, double eps,
                         int64_t group_size, int64_t flags, const Tensor& d_out) {
  const NormInputs in(x, weight, bias, z, eps, group_size, {flags});
  invoke(gk_gated_norm_backward, gk_gated_norm_backward_workspace_size,
         {.inputs = &in.inputs,
          .d_out = View("d_out", d_out),
          .d_x = View("d_x", d_x),
          .d_weight = View("d_weight", d_weight),
          .d_bias = if_wanted(bias.has_value(), "d_bias", d_bias),
          .d_z = if_wanted(z.has_value(), "d_z", d_z)},
         {}, in.x);
}

}  // namespace

// clang-format off
#define FILTER "Tensor x, Tensor weight, Tensor? bias"
#define CONV FILTER ", Tensor? seq_idx, Tensor? initial_states, int flags"
#define STEP "Tensor x, Tensor dt, Tensor A, Tensor B, Tensor C, Tensor? D, Tensor? z, Tensor? dt_bias"
#define RULE "float least, float most, int flags"
#define SCAN STEP ", Tensor? initial_states, Tensor? seq_idx, " RULE
#define NORM FILTER ", Tensor? z, float eps, int group_size, int flags"
GK_SCHEMAS(ops) {
  ops.def("causal_conv_out(Tensor(a!) out, Tensor(b!) final_states, " CONV ") -> ()");
  ops.def("causal_conv_backward_out(Tensor(a!) d_x, Tensor(b!) d_weight, Tensor(c!) d_bias, "
          "Tensor(d!) d_initial_states, " CONV ", Tensor d_out, Tensor? d_final_states) -> ()");
  ops.def("causal_conv_update_out(Tensor(a!) out, Tensor(b!) conv_state, " FILTER ", "
          "Tensor? cache_seqlens, Tensor? conv_state_indices, int flags) -> ()");
  ops.def("state_scan_out(Tensor(a!) out, Tensor(b!) final_states, Tensor(c!) varlen_states, " SCAN ", "
          "Tensor? cu_seqlens) -> ()");
  ops.def("state_scan_backward_out(Tensor(a!) d_x, Tensor(b!) d_dt, Tensor(c!) d_A, Tensor(d!) d_B, "
          "Tensor(e!) d_C, Tensor(f!) d_D, Tensor(g!) d_z, Tensor(h!) d_dt_bias, "
          "Tensor(i!) d_initial_states, " SCAN ", Tensor d_out, Tensor? d_final_states) -> ()");
  ops.def("state_update_out(Tensor(a!) out, Tensor(b!) state, " STEP ", "
          "Tensor? state_batch_indices, " RULE ") -> ()");
  ops.def("gated_norm_out(Tensor(a!) out, " NORM ") -> ()");
  ops.def("gated_norm_backward_out(Tensor(a!) d_x, Tensor(b!) d_weight, Tensor(c!) d_bias, "
          "Tensor(d!) d_z, " NORM ", Tensor d_out) -> ()");
}
// clang-format on

GK_KERNELS(ops) {
  ops.impl("causal_conv_out", TORCH_BOX(&causal_conv));
  ops.impl("causal_conv_backward_out", TORCH_BOX(&causal_conv_backward));
  ops.impl("causal_conv_update_out", TORCH_BOX(&causal_conv_update));
  ops.impl("state_scan_out", TORCH_BOX(&scan));
  ops.impl("state_scan_backward_out", TORCH_BOX(&scan_backward));
  ops.impl("state_update_out", TORCH_BOX(&state_update));
  ops.impl("gated_norm_out", TORCH_BOX(&gated_norm));
  ops.impl("gated_norm_backward_out", TORCH_BOX(&gated_norm_backward));
}

}  // namespace gk::binding
