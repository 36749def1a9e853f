// The torch ops. They make results and views; the core checks every argument. The shapes, types
// and strides of the results are repeated in gemm_kernels/_fakes.py.
#include <torch/csrc/stable/library.h>

#include <mutex>
#include <set>
#include <tuple>
#include <vector>

#include "binding/invoke.h"
#include "registration.h"

// In the C ABI, a field left out means its default.
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"

namespace gk::binding {
namespace {

// FP8 operands give bf16. So does any type that the core is about to refuse.
int32_t result_type(Mode mode, const View& input) {
  if (mode.out_type() != 0) return kTorchTypes.at(mode.out_type());
  const bool plain = input->dtype == GK_FLOAT32 || input->dtype == GK_FLOAT16;
  return kTorchTypes[plain ? input->dtype : GK_BFLOAT16];
}

// Integers without scales give int32.
int32_t product_type(Mode mode, const Input& a, const Input& b) {
  const bool integers = a.data()->dtype >= GK_INT8 && a.data()->dtype <= GK_BINARY;
  const bool exact = integers && mode.out_type() == 0 && !a.has_scale() && !b.has_scale();
  return exact ? kTorchTypes[GK_INT32] : result_type(mode, a.data());
}

int64_t blocks_along(int64_t size, int64_t block) {
  return block > 0 ? (size + block - 1) / block : size > 0;
}

Layout scale_layout(const View& x, int64_t block_rows, int64_t block_cols) {
  const int rank = x->rank;
  Layout layout(x, blocks_along(x.size(rank - 1), block_cols));
  if (rank < 2) return layout;
  layout.sizes[rank - 2] = blocks_along(x.size(rank - 2), block_rows);
  // A product reads the scales of many rows for one block of K, so those lie side by side.
  layout.pack(block_rows == 1 && layout.sizes[rank - 1] > 1 ? rank - 1 : rank);
  return layout;
}

// New FP8 data with its fp32 scales.
struct NewOperand {
  NewOperand(const Layout& layout, int32_t type, int64_t block_rows, int64_t block_cols,
             const View& neighbour)
      : data(allocate(layout, type, neighbour)),
        data_view("data", data),
        scale(allocate(scale_layout(data_view, block_rows, block_cols), kTorchTypes[GK_FLOAT32],
                       neighbour)),
        scale_view("scale", scale),
        fields{sizeof fields, data_view, scale_view, int32_t(block_rows), int32_t(block_cols)} {}
  NewOperand(const NewOperand&) = delete;

  const Tensor data;
  const View data_view;
  const Tensor scale;
  const View scale_view;
  const gk_operand fields;
};

std::tuple<Tensor, Tensor> quantize(const Tensor& x, int64_t bits, int64_t block_rows,
                                    int64_t block_cols) {
  const Mode mode{bits};
  const View input("x", x);
  const NewOperand out(Layout(input), result_type(mode, input), block_rows, block_cols, input);
  invoke(gk_quantize, gk_quantize_workspace_size,
         {.x = input,
          .out = &out.fields,
          .power_of_two = mode.variant(),
          .amax_floor = mode.high_floor() ? 1e-4 : 0.0},
         mode, input);
  return {out.data, out.scale};
}

// Gives the transposed data and scales, the untransposed ones if the mode's switch is set, and the
// block ends if there are offsets. What is not asked for is empty.
std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> quantize_transposed(const Tensor& x,
                                                                       int64_t bits,
                                                                       int64_t block_rows,
                                                                       const MaybeTensor& offsets) {
  constexpr int64_t kBlock = 128;
  const Mode mode{bits};
  const View input("x", x), groups("offsets", offsets);
  const int rank = input->rank;
  const int64_t rows = input.size(rank - 2);
  const int64_t blocks = offsets ? rows / kBlock + groups.size(0) + 1 : blocks_along(rows, kBlock);
  Layout padded(input, blocks * kBlock);
  if (rank >= 2) padded.sizes[rank - 2] = input.size(rank - 1);
  padded.pack(rank);
  const int32_t type = result_type(mode, input);
  const NewOperand transposed(padded, type, block_rows, kBlock, input);
  const NewOperand out(mode.variant() ? Layout(input) : Layout(0), type, 1, kBlock, input);
  const Tensor ends = allocate(Layout(groups.size(0)), kTorchTypes[GK_INT32], input);
  const View ends_view("block_ends", ends);
  invoke(gk_quantize_transposed, gk_quantize_transposed_workspace_size,
         {.x = input,
          .transposed = &transposed.fields,
          .out = mode.variant() ? &out.fields : nullptr,
          .offsets = groups,
          .block_ends = offsets ? static_cast<const gk_tensor*>(ends_view) : nullptr},
         mode, input);
  return {transposed.data, transposed.scale, out.data, out.scale, ends};
}

Tensor dequantize(const Tensor& q, const MaybeTensor& q_scale, int64_t bits,
                  const MaybeTensor& zero_point, const MaybeTensor& order) {
  const Mode mode{bits};
  const Input input({"q", q}, {"q.scale", q_scale}, mode.second_packing(),
                    {"q.zero_point", zero_point}, {"q.order", order});
  const View& data = input.data();
  const Tensor out = allocate(Layout(data), result_type(mode, data), data);
  invoke(gk_dequantize, gk_dequantize_workspace_size, {.q = input, .out = View("out", out)}, mode,
         data);
  return out;
}

Input input_a(const Tensor& a, const MaybeTensor& scale, Mode mode) {
  return {{"a", a}, {"a.scale", scale}, mode.first_packing()};
}

Input input_b(const Tensor& b, const MaybeTensor& scale, Mode mode, const MaybeTensor& zero_point,
              const MaybeTensor& order) {
  return {{"b", b},
          {"b.scale", scale},
          mode.second_packing(),
          {"b.zero_point", zero_point},
          {"b.order", order}};
}

struct Epilogue {
  MaybeTensor bias, c;
  double alpha = 1.0, beta = 1.0;
};

void multiply(const Input& a, const Input& b, Mode mode, const Epilogue& epilogue,
              const Tensor& out) {
  invoke(gk_gemm, gk_gemm_workspace_size,
         {.a = a,
          .b = b,
          .out = View("out", out),
          .bias = View("bias", epilogue.bias),
          .c = View("c", epilogue.c),
          .activation = mode.function(),
          .alpha64 = &epilogue.alpha,
          .beta64 = &epilogue.beta},
         mode, a.data());
}

Tensor gemm_fused(const Tensor& a, const MaybeTensor& a_scale, const Tensor& b,
                  const MaybeTensor& b_scale, int64_t bits, const MaybeTensor& bias,
                  const MaybeTensor& c, double alpha, double beta, const MaybeTensor& zero_point,
                  const MaybeTensor& order) {
  const Mode mode{bits};
  const Packing packing = mode.first_packing();
  const Rows data("a", a, /*may_copy=*/packing.axis_from_end() == 0), scale("a.scale", a_scale);
  const Input left(data.view(), scale.view(), packing);
  const Input right = input_b(b, b_scale, mode, zero_point, order);
  const Tensor out = allocate(Layout(left.data(), right.data().size(0)),
                              product_type(mode, left, right), left.data());
  multiply(left, right, mode, {bias, c, alpha, beta}, out);
  return out;
}

// The usual call, with as few arguments as it can have.
Tensor gemm(const Tensor& a, const MaybeTensor& a_scale, const Tensor& b,
            const MaybeTensor& b_scale, int64_t bits) {
  return gemm_fused(a, a_scale, b, b_scale, bits, {}, {}, 1.0, 1.0, {}, {});
}

// Copies nothing, so that the core sees any overlap with `out`.
void gemm_out(const Tensor& out, const Tensor& a, const MaybeTensor& a_scale, const Tensor& b,
              const MaybeTensor& b_scale, int64_t bits, const MaybeTensor& bias,
              const MaybeTensor& c, double alpha, double beta, const MaybeTensor& zero_point,
              const MaybeTensor& order) {
  const Mode mode{bits};
  const Input left = input_a(a, a_scale, mode),
              right = input_b(b, b_scale, mode, zero_point, order);
  multiply(left, right, mode, {bias, c, alpha, beta}, out);
}

Tensor linear(const Tensor& x, const Tensor& weight, const MaybeTensor& weight_scale, int64_t bits,
              const MaybeTensor& bias, const MaybeTensor& input_scale,
              const MaybeTensor& zero_point, const MaybeTensor& order) {
  const Mode mode{bits};
  const Rows rows("x", x);
  const View& input = rows.view();
  const Input weights({"weight", weight}, {"weight.scale", weight_scale}, mode.second_packing(),
                      {"weight.zero_point", zero_point}, {"weight.order", order});
  const Tensor out =
      allocate(Layout(input, weights.data().size(0)), result_type(mode, input), input);
  invoke(gk_linear, gk_linear_workspace_size,
         {.x = input,
          .weight = weights,
          .out = View("out", out),
          .bias = View("bias", bias),
          .input_scale = View("input_scale", input_scale),
          .activation = mode.function()},
         mode, input);
  return out;
}

struct Operands {
  Operands(const Tensor& a_data, const MaybeTensor& a_scales, const Tensor& b_data,
           const MaybeTensor& b_scales)
      : a("a", a_data),
        a_scale("a.scale", a_scales),
        b("b", b_data),
        b_scale("b.scale", b_scales) {}
  Operands(const Operands&) = delete;

  const View a, a_scale, b, b_scale;
  const gk_operand left = operand(a, a_scale), right = operand(b, b_scale);
};

// The mode's switch makes the rows, not the batch, the result's slowest axis.
Tensor batched_gemm(const Tensor& a, const MaybeTensor& a_scale, const Tensor& b,
                    const MaybeTensor& b_scale, int64_t bits) {
  const Mode mode{bits};
  const View first("a", a), first_scale("a.scale", a_scale);
  const View second("b", b), second_scale("b.scale", b_scale);
  const gk_operand left = operand(first, first_scale), right = operand(second, second_scale);
  Layout layout(first.size(mode.variant()), first.size(!mode.variant()), second.size(1));
  if (mode.variant()) {
    std::swap(layout.sizes[0], layout.sizes[1]);
    std::swap(layout.strides[0], layout.strides[1]);
  }
  const Tensor out = allocate(layout, result_type(mode, first), first);
  invoke(gk_batched_gemm, gk_batched_gemm_workspace_size,
         {.a = &left, .b = &right, .out = View("out", out)}, mode, first);
  return out;
}

// The mode's switch zeroes unused rows.
void multiply_groups(const Input& a, const Input& b, Mode mode, const MaybeTensor& offsets,
                     const MaybeTensor& counts, int64_t expected_rows, const Tensor& out) {
  invoke(gk_grouped_gemm, gk_grouped_gemm_workspace_size,
         {.a = a,
          .b = b,
          .out = View("out", out),
          .offsets = View("offsets", offsets),
          .counts = View("counts", counts),
          .expected_rows = expected_rows,
          .zero_unused = mode.variant()},
         mode, a.data());
}

void grouped_gemm_out(const Tensor& out, const Tensor& a, const MaybeTensor& a_scale,
                      const Tensor& b, const MaybeTensor& b_scale, int64_t bits,
                      const MaybeTensor& offsets, const MaybeTensor& counts, int64_t expected_rows,
                      const MaybeTensor& zero_point, const MaybeTensor& order) {
  const Mode mode{bits};
  const Input left = input_a(a, a_scale, mode),
              right = input_b(b, b_scale, mode, zero_point, order);
  multiply_groups(left, right, mode, offsets, counts, expected_rows, out);
}

Tensor grouped_gemm(const Tensor& a, const MaybeTensor& a_scale, const Tensor& b,
                    const MaybeTensor& b_scale, int64_t bits, const MaybeTensor& offsets,
                    const MaybeTensor& counts, int64_t expected_rows, const MaybeTensor& zero_point,
                    const MaybeTensor& order) {
  const Mode mode{bits};
  const Input left = input_a(a, a_scale, mode),
              right = input_b(b, b_scale, mode, zero_point, order);
  const Tensor out = allocate(Layout(left.data(), right.data().size(1)),
                              product_type(mode, left, right), left.data());
  multiply_groups(left, right, mode, offsets, counts, expected_rows, out);
  return out;
}

void grouped_gemm_in_runs(const Tensor& out, const Tensor& a, const MaybeTensor& a_scale,
                          const Tensor& b, const MaybeTensor& b_scale, int64_t bits,
                          const Tensor& row_groups, int64_t run_rows) {
  const Operands operands(a, a_scale, b, b_scale);
  invoke(gk_grouped_gemm, gk_grouped_gemm_workspace_size,
         {.a = &operands.left,
          .b = &operands.right,
          .out = View("out", out),
          .row_groups = View("row_groups", row_groups),
          .run_rows = run_rows},
         {bits}, operands.a);
}

Tensor k_grouped_gemm(const Tensor& a, const MaybeTensor& a_scale, const Tensor& b,
                      const MaybeTensor& b_scale, int64_t bits, const Tensor& block_ends,
                      const MaybeTensor& c) {
  const Operands operands(a, a_scale, b, b_scale);
  const View ends("block_ends", block_ends);
  const Layout layout(ends.size(0), operands.a.size(0), operands.b.size(0));
  const Tensor out = allocate(layout, result_type({bits}, operands.a), operands.a);
  invoke(gk_k_grouped_gemm, gk_k_grouped_gemm_workspace_size,
         {.a = &operands.left,
          .b = &operands.right,
          .out = View("out", out),
          .block_ends = ends,
          .c = View("c", c)},
         {bits}, operands.a);
  return out;
}

void k_grouped_gemm_in_series(const Tensor& out, const Tensor& a, const MaybeTensor& a_scale,
                              const Tensor& b, const MaybeTensor& b_scale, int64_t bits,
                              const std::vector<int64_t>& sizes, const MaybeTensor& c) {
  const Operands operands(a, a_scale, b, b_scale);
  const View result("out", out);
  if (int64_t(sizes.size()) != result.size(0))
    raise("ValueError", "sizes must have an entry for each matrix of out");
  invoke(gk_k_grouped_gemm, gk_k_grouped_gemm_workspace_size,
         {.a = &operands.left,
          .b = &operands.right,
          .out = result,
          .c = View("c", c),
          .sizes = sizes.data()},
         {bits}, operands.a);
}

std::tuple<Tensor, Tensor> route(const Tensor& logits, int64_t top_k, int64_t bits,
                                 const MaybeTensor& bias, int64_t num_groups, int64_t top_groups,
                                 double scale) {
  const Mode mode{bits};
  const Rows rows("logits", logits);
  const View& input = rows.view();
  const Layout layout(input, top_k);
  const Tensor ids = allocate(layout, kTorchTypes[GK_INT32], input);
  const Tensor weights = allocate(layout, kTorchTypes[GK_FLOAT32], input);
  const float factor = scale;
  invoke(gk_route, gk_route_workspace_size,
         {.logits = input,
          .expert_ids = View("expert_ids", ids),
          .expert_weights = View("expert_weights", weights),
          .bias = View("bias", bias),
          .scale = &factor,
          .scoring = mode.function(),
          .no_normalize = !mode.variant(),
          .num_groups = static_cast<int32_t>(num_groups),
          .top_groups = static_cast<int32_t>(top_groups),
          .group_score = mode.group_score()},
         mode, input);
  return {ids, weights};
}

using GateNumbers = std::optional<std::vector<double>>;  // of a GatedActivation, in its order

class Gate {
 public:
  Gate(Mode mode, const GateNumbers& given) {
    if (given) {
      for (size_t i = 0; i < std::size(numbers_); ++i) numbers_[i] = given->at(i);
      fields_ = {0, &numbers_[0], &numbers_[1], &numbers_[2], &numbers_[3],
                 0, numbers_[4],  numbers_[5],  numbers_[6]};
    }
    fields_.struct_size = sizeof fields_;
    fields_.function = mode.function();
  }
  Gate(const Gate&) = delete;

  operator const gk_gated_activation*() const { return &fields_; }

 private:
  float numbers_[7];
  gk_gated_activation fields_{};
};

std::tuple<Tensor, Tensor> quantize_gated(const Tensor& gate, int64_t bits, int64_t block_cols,
                                          const Tensor& up, const GateNumbers& activation) {
  const Mode mode{bits};
  const View input("gate", gate);
  const NewOperand out(Layout(input), result_type(mode, input), 1, block_cols, input);
  invoke(gk_quantize_gated, gk_quantize_gated_workspace_size,
         {.gate = input,
          .up = View("up", up),
          .out = &out.fields,
          .activation = Gate(mode, activation),
          .power_of_two = mode.variant()},
         mode, input);
  return {out.data, out.scale};
}

// A function in the mode subtracts the mean. Without a residual, the sum is empty.
std::tuple<Tensor, Tensor, Tensor> quantize_norm(const Tensor& x, int64_t bits, int64_t block_cols,
                                                 const MaybeTensor& residual,
                                                 const MaybeTensor& weight, const MaybeTensor& bias,
                                                 double eps) {
  const Mode mode{bits};
  const View input("x", x);
  const NewOperand out(Layout(input), result_type(mode, input), 1, block_cols, input);
  const Tensor sum = allocate(residual ? Layout(input) : Layout(0), result_type({0}, input), input);
  const View sum_view("sum", sum);
  const float narrow_eps = eps;
  invoke(gk_quantize_norm, gk_quantize_norm_workspace_size,
         {.x = input,
          .out = &out.fields,
          .weight = View("weight", weight),
          .bias = View("bias", bias),
          .residual = View("residual", residual),
          .sum = residual ? static_cast<const gk_tensor*>(sum_view) : nullptr,
          .eps = &narrow_eps,
          .subtract_mean = mode.function(),
          .power_of_two = mode.variant()},
         mode, input);
  return {out.data, out.scale, sum};
}

struct ExpertTensors {
  const Tensor& data;
  const MaybeTensor &scale, &zero_point, &order, &bias;
};

// Of `gating`, only the activation's fields are read.
Tensor run_moe(const Tensor& x, const ExpertTensors& gate_up, const ExpertTensors& down,
               const Tensor& expert_ids, const Tensor& expert_weights, Mode mode,
               const gk_moe_args& gating) {
  const Rows tokens("x", x), ids("expert_ids", expert_ids),
      weights("expert_weights", expert_weights);
  const View& input = tokens.view();
  const Input first({"gate_up", gate_up.data}, {"gate_up.scale", gate_up.scale},
                    mode.first_packing(), {"gate_up.zero_point", gate_up.zero_point},
                    {"gate_up.order", gate_up.order});
  const Input second({"down", down.data}, {"down.scale", down.scale}, mode.second_packing(),
                     {"down.zero_point", down.zero_point}, {"down.order", down.order});
  const Tensor out = allocate(Layout(input), result_type(mode, input), input);
  invoke(gk_moe, gk_moe_workspace_size,
         {.x = input,
          .gate_up = first,
          .down = second,
          .expert_ids = ids.view(),
          .expert_weights = weights.view(),
          .out = View("out", out),
          .gate_up_bias = View("gate_up_bias", gate_up.bias),
          .down_bias = View("down_bias", down.bias),
          .activation = gating.activation,
          .interleaved = mode.variant(),
          .custom_gate = gating.custom_gate},
         mode, input);
  return out;
}

Tensor moe(const Tensor& x, const Tensor& gate_up, const MaybeTensor& gate_up_scale,
           const Tensor& down, const MaybeTensor& down_scale, const Tensor& expert_ids,
           const Tensor& expert_weights, int64_t bits, const MaybeTensor& gate_up_bias,
           const MaybeTensor& down_bias, const MaybeTensor& gate_up_zero_point,
           const MaybeTensor& gate_up_order, const MaybeTensor& down_zero_point,
           const MaybeTensor& down_order, const GateNumbers& activation) {
  return run_moe(x, {gate_up, gate_up_scale, gate_up_zero_point, gate_up_order, gate_up_bias},
                 {down, down_scale, down_zero_point, down_order, down_bias}, expert_ids,
                 expert_weights, {bits}, {.activation = Gate({bits}, activation)});
}

// `gate` is the address of a function for `custom_gate`, so this op must never enter a graph.
Tensor moe_with_callback(const Tensor& x, const Tensor& gate_up, const MaybeTensor& gate_up_scale,
                         const Tensor& down, const MaybeTensor& down_scale,
                         const Tensor& expert_ids, const Tensor& expert_weights, int64_t bits,
                         const MaybeTensor& gate_up_bias, const MaybeTensor& down_bias,
                         const MaybeTensor& gate_up_zero_point, const MaybeTensor& gate_up_order,
                         const MaybeTensor& down_zero_point, const MaybeTensor& down_order,
                         int64_t gate) {
  return run_moe(x, {gate_up, gate_up_scale, gate_up_zero_point, gate_up_order, gate_up_bias},
                 {down, down_scale, down_zero_point, down_order, down_bias}, expert_ids,
                 expert_weights, {bits},
                 {.custom_gate = reinterpret_cast<decltype(gk_moe_args::custom_gate)>(gate)});
}

// An op, so that a compiled backward pass fails when it runs rather than when it is traced.
Tensor refuse_backward(const Tensor&) {
  raise(
      "NotImplementedError",
      "gemm-kernels has no backward pass for an input that requires grad: only linear, moe and "
      "route have one, of the first order, and not for quantised data or scales; freeze or detach "
      "that input");
}

std::tuple<int64_t, bool> current_settings() {
  return {settings.max_sms.load(), settings.dependent_launch.load()};
}

// Each of these returns the earlier value.
int64_t exchange_max_sms(int64_t value) { return settings.max_sms.exchange(value); }

bool exchange_dependent_launch(bool value) { return settings.dependent_launch.exchange(value); }

std::string exchange_forced_plan(const std::string& text) {
  // Texts are kept for good, since another thread may still be reading an earlier one.
  static std::set<std::string> texts;
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  const char* earlier =
      settings.forced_plan.exchange(text.empty() ? nullptr : texts.insert(text).first->c_str());
  return earlier ? earlier : "";
}

std::tuple<std::string, std::string> plans() { return {last_plans.chosen, last_plans.candidates}; }

}  // namespace

// The mode is called `flags` here, because the compiler keeps the name `mode` for itself.
#define OPERANDS "Tensor a, Tensor? a_scale, Tensor b, Tensor? b_scale, int flags"
#define PACKING "Tensor? zero_point=None, Tensor? order=None"
#define EPILOGUE "Tensor? bias, Tensor? c, float alpha, float beta, " PACKING
#define GROUPS "Tensor? offsets, Tensor? counts, int expected_rows, " PACKING
#define LAYER                                                                          \
  "Tensor x, Tensor gate_up, Tensor? gate_up_scale, Tensor down, Tensor? down_scale, " \
  "Tensor expert_ids, Tensor expert_weights, int flags, Tensor? gate_up_bias, "        \
  "Tensor? down_bias, Tensor? gate_up_zero_point, Tensor? gate_up_order, "             \
  "Tensor? down_zero_point, Tensor? down_order"

STABLE_TORCH_LIBRARY_EXPAND(TORCH_EXTENSION_NAME, ops) {
  ops.def("quantize(Tensor x, int flags, int block_rows, int block_cols) -> (Tensor, Tensor)");
  ops.def(
      "quantize_transposed(Tensor x, int flags, int block_rows, Tensor? offsets) -> (Tensor, "
      "Tensor, Tensor, Tensor, Tensor)");
  ops.def(
      "quantize_gated(Tensor gate, int flags, int block_cols, Tensor up, float[]? activation) -> "
      "(Tensor, Tensor)");
  ops.def(
      "quantize_norm(Tensor x, int flags, int block_cols, Tensor? residual, Tensor? weight, "
      "Tensor? bias, float eps) -> (Tensor, Tensor, Tensor)");
  ops.def("dequantize(Tensor q, Tensor? q_scale, int flags, " PACKING ") -> Tensor");
  ops.def("gemm(" OPERANDS ") -> Tensor");
  ops.def("gemm_fused(" OPERANDS ", " EPILOGUE ") -> Tensor");
  ops.def("gemm_out(Tensor(a!) out, " OPERANDS ", " EPILOGUE ") -> ()");
  ops.def(
      "linear(Tensor x, Tensor weight, Tensor? weight_scale, int flags, Tensor? bias, "
      "Tensor? input_scale, " PACKING ") -> Tensor");
  ops.def("batched_gemm(" OPERANDS ") -> Tensor");
  ops.def("grouped_gemm(" OPERANDS ", " GROUPS ") -> Tensor");
  ops.def("grouped_gemm_out(Tensor(a!) out, " OPERANDS ", " GROUPS ") -> ()");
  ops.def("grouped_gemm_in_runs(Tensor(a!) out, " OPERANDS
          ", Tensor row_groups, int run_rows) -> ()");
  ops.def("k_grouped_gemm(" OPERANDS ", Tensor block_ends, Tensor? c) -> Tensor");
  ops.def("k_grouped_gemm_in_series(Tensor(a!) out, " OPERANDS ", int[] sizes, Tensor? c) -> ()");
  ops.def(
      "route(Tensor logits, int top_k, int flags, Tensor? bias, int num_groups, int top_groups, "
      "float scale) -> (Tensor, Tensor)");
  ops.def("moe(" LAYER ", float[]? activation) -> Tensor");
  ops.def("moe_with_callback(" LAYER ", int gate) -> Tensor");
  ops.def("refuse_backward(Tensor gradient) -> Tensor");
  ops.def("current_settings() -> (int, bool)");
  ops.def("exchange_max_sms(int value) -> int");
  ops.def("exchange_dependent_launch(bool value) -> bool");
  ops.def("exchange_forced_plan(str text) -> str");
  ops.def("plans() -> (str, str)");
}

// One key for every device, so that the core can say why it does not serve one.
STABLE_TORCH_LIBRARY_IMPL_EXPAND(TORCH_EXTENSION_NAME, CompositeExplicitAutograd, ops) {
  ops.impl("quantize", TORCH_BOX(&quantize));
  ops.impl("quantize_transposed", TORCH_BOX(&quantize_transposed));
  ops.impl("quantize_gated", TORCH_BOX(&quantize_gated));
  ops.impl("quantize_norm", TORCH_BOX(&quantize_norm));
  ops.impl("dequantize", TORCH_BOX(&dequantize));
  ops.impl("gemm", TORCH_BOX(&gemm));
  ops.impl("gemm_fused", TORCH_BOX(&gemm_fused));
  ops.impl("gemm_out", TORCH_BOX(&gemm_out));
  ops.impl("linear", TORCH_BOX(&linear));
  ops.impl("batched_gemm", TORCH_BOX(&batched_gemm));
  ops.impl("grouped_gemm", TORCH_BOX(&grouped_gemm));
  ops.impl("grouped_gemm_out", TORCH_BOX(&grouped_gemm_out));
  ops.impl("grouped_gemm_in_runs", TORCH_BOX(&grouped_gemm_in_runs));
  ops.impl("k_grouped_gemm", TORCH_BOX(&k_grouped_gemm));
  ops.impl("k_grouped_gemm_in_series", TORCH_BOX(&k_grouped_gemm_in_series));
  ops.impl("route", TORCH_BOX(&route));
  ops.impl("moe", TORCH_BOX(&moe));
  ops.impl("moe_with_callback", TORCH_BOX(&moe_with_callback));
  ops.impl("refuse_backward", TORCH_BOX(&refuse_backward));
  ops.impl("current_settings", TORCH_BOX(&current_settings));
  ops.impl("exchange_max_sms", TORCH_BOX(&exchange_max_sms));
  ops.impl("exchange_dependent_launch", TORCH_BOX(&exchange_dependent_launch));
  ops.impl("exchange_forced_plan", TORCH_BOX(&exchange_forced_plan));
  ops.impl("plans", TORCH_BOX(&plans));
}

}  // namespace gk::binding

REGISTER_EXTENSION(TORCH_EXTENSION_NAME)
