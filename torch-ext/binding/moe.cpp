// The ops of gemm_kernels/_moe/.
#include "gate.h"
#include "library.h"

namespace gk::binding {
namespace {

// The switches of `route`, and those of `moe`.
constexpr int kNormalize = 0, kGroupMax = 1;
constexpr int kInterleaved = 0, kUngated = 1;

void route(const Tensor& ids, const Tensor& weights, const Tensor& logits, int64_t /*top_k*/,
           int64_t flags, const MaybeTensor& bias, int64_t num_groups, int64_t top_groups,
           double scale) {
  const Mode mode{flags};
  const Rows rows("logits", logits);
  const float factor = scale;
  invoke(gk_route, gk_route_workspace_size,
         {.logits = rows.view(),
          .expert_ids = View("expert_ids", ids),
          .expert_weights = View("expert_weights", weights),
          .bias = View("bias", bias),
          .scale = &factor,
          .scoring = mode.function(),
          .no_normalize = !mode.has(kNormalize),
          .num_groups = static_cast<int32_t>(num_groups),
          .top_groups = static_cast<int32_t>(top_groups),
          .group_score = mode.has(kGroupMax) ? GK_GROUP_MAX : GK_GROUP_TOP_TWO},
         mode, rows.view());
}

void set_activation(gk_moe_args& args, const Gate& gate) { args.activation = gate; }

// The address of a function, so an op that takes one must never enter a graph.
struct Callback {
  Callback(Mode, int64_t given) : address(given) {}
  int64_t address;
};

void set_activation(gk_moe_args& args, Callback callback) {
  args.custom_gate = reinterpret_cast<decltype(args.custom_gate)>(callback.address);
}

// `Given` is the op's last argument, and `Activation` what is made of it.
template <class Activation, class Given>
void moe(const Tensor& out, const Tensor& x, const Tensor& gate_up,
         const MaybeTensor& gate_up_scale, const MaybeTensor& gate_up_zero_point,
         const MaybeTensor& gate_up_order, const MaybeTensor& gate_up_global_scale,
         int64_t gate_up_packing, const Tensor& down, const MaybeTensor& down_scale,
         const MaybeTensor& down_zero_point, const MaybeTensor& down_order,
         const MaybeTensor& down_global_scale, int64_t down_packing, const Tensor& expert_ids,
         const Tensor& expert_weights, int64_t flags, const MaybeTensor& gate_up_bias,
         const MaybeTensor& down_bias, Given given) {
  const Mode mode{flags};
  const Rows tokens("x", x), ids("expert_ids", expert_ids),
      weights("expert_weights", expert_weights);
  const Input first({"gate_up", gate_up}, {"gate_up.scale", gate_up_scale}, {gate_up_packing},
                    {"gate_up.zero_point", gate_up_zero_point}, {"gate_up.order", gate_up_order},
                    {"gate_up.global_scale", gate_up_global_scale});
  const Input second({"down", down}, {"down.scale", down_scale}, {down_packing},
                     {"down.zero_point", down_zero_point}, {"down.order", down_order},
                     {"down.global_scale", down_global_scale});
  const View result("out", out), first_bias("gate_up_bias", gate_up_bias),
      second_bias("down_bias", down_bias);
  gk_moe_args args{.x = tokens.view(),
                   .gate_up = first,
                   .down = second,
                   .expert_ids = ids.view(),
                   .expert_weights = weights.view(),
                   .out = result,
                   .gate_up_bias = first_bias,
                   .down_bias = second_bias,
                   .interleaved = mode.has(kInterleaved),
                   .ungated = mode.has(kUngated)};
  const Activation activation(mode, given);
  set_activation(args, activation);
  invoke(gk_moe, gk_moe_workspace_size, args, mode, tokens.view());
}

// The usual call, with few arguments, since each costs host time.
void usual_moe(const Tensor& out, const Tensor& x, const Tensor& gate_up,
               const MaybeTensor& gate_up_scale, const Tensor& down, const MaybeTensor& down_scale,
               const Tensor& expert_ids, const Tensor& expert_weights, int64_t flags) {
  moe<Gate, const GateNumbers&>(out, x, gate_up, gate_up_scale, {}, {}, {}, 0, down, down_scale, {},
                                {}, {}, 0, expert_ids, expert_weights, flags, {}, {}, {});
}

}  // namespace

// clang-format off
#define LAYER "Tensor(a!) out, Tensor x, " GK_PARTS("gate_up") ", " GK_PARTS("down") \
  ", Tensor expert_ids, Tensor expert_weights, int flags, Tensor? gate_up_bias, Tensor? down_bias"

GK_SCHEMAS(ops) {
  ops.def("route_out(Tensor(a!) ids, Tensor(b!) weights, Tensor logits, int top_k, int flags, "
          "Tensor? bias, int num_groups, int top_groups, float scale) -> ()");
  ops.def("moe_out(Tensor(a!) out, Tensor x, " GK_PAIR("gate_up") ", " GK_PAIR("down")
          ", Tensor expert_ids, Tensor expert_weights, int flags) -> ()");
  ops.def("general_moe_out(" LAYER ", float[]? activation) -> ()");
  ops.def("moe_with_callback(" LAYER ", int gate) -> ()");
}
// clang-format on

GK_KERNELS(ops) {
  ops.impl("route_out", TORCH_BOX(&route));
  ops.impl("moe_out", TORCH_BOX(&usual_moe));
  ops.impl("general_moe_out", TORCH_BOX((&moe<Gate, const GateNumbers&>)));
  ops.impl("moe_with_callback", TORCH_BOX((&moe<Callback, int64_t>)));
}

}  // namespace gk::binding
