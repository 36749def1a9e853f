// The ops of gemm_kernels/_gemm/.
#include <vector>

#include "library.h"

namespace gk::binding {
namespace {

// The switch that says that `out` is new, and not the caller's.
constexpr int kFresh = 0;
constexpr int kGated = 1;  // of a linear layer

Input input_b(const Tensor& b, const MaybeTensor& scale, const MaybeTensor& zero_point = {},
              const MaybeTensor& order = {}, const MaybeTensor& global_scale = {},
              int64_t packing = 0) {
  return {{"b", b},           {"b.scale", scale},
          {packing},          {"b.zero_point", zero_point},
          {"b.order", order}, {"b.global_scale", global_scale}};
}

void gemm_fused(const Tensor& out, const Tensor& a, const MaybeTensor& a_scale, int64_t a_packing,
                const Tensor& b, const MaybeTensor& b_scale, const MaybeTensor& b_zero_point,
                const MaybeTensor& b_order, const MaybeTensor& b_global_scale, int64_t b_packing,
                int64_t flags, const MaybeTensor& bias, const MaybeTensor& c, double alpha,
                double beta) {
  const Mode mode{flags};
  const Packing packing{a_packing};
  // A copy would hide from the core any overlap with the caller's `out`.
  const bool may_copy = mode.has(kFresh);
  const Rows data("a", a, may_copy && packing.axis_from_end() == 0);
  const Rows scale("a.scale", a_scale, may_copy);
  const Input left(data.view(), scale.view(), packing);
  invoke(gk_gemm, gk_gemm_workspace_size,
         {.a = left,
          .b = input_b(b, b_scale, b_zero_point, b_order, b_global_scale, b_packing),
          .out = View("out", out),
          .bias = View("bias", bias),
          .c = View("c", c),
          .activation = mode.function(),
          .alpha64 = &alpha,
          .beta64 = &beta},
         mode, left.data());
}

// The usual call, with few arguments, since each costs host time.
void gemm(const Tensor& out, const Tensor& a, const MaybeTensor& a_scale, const Tensor& b,
          const MaybeTensor& b_scale, int64_t flags, const MaybeTensor& bias) {
  gemm_fused(out, a, a_scale, 0, b, b_scale, {}, {}, {}, 0, flags, bias, {}, 1.0, 1.0);
}

void fused_linear(const Tensor& out, const Tensor& x, const Tensor& weight,
                  const MaybeTensor& scale, const MaybeTensor& zero_point, const MaybeTensor& order,
                  const MaybeTensor& global_scale, int64_t packing, int64_t flags,
                  const MaybeTensor& bias, const MaybeTensor& input_scale,
                  const MaybeTensor& norm_weight, double norm_eps, double norm_offset,
                  const MaybeTensor& residual) {
  const Mode mode{flags};
  const Rows rows("x", x), added("residual", residual);
  const float eps = norm_eps;
  invoke(gk_linear, gk_linear_workspace_size,
         {.x = rows.view(),
          .weight = Input({"weight", weight}, {"weight.scale", scale}, {packing},
                          {"weight.zero_point", zero_point}, {"weight.order", order},
                          {"weight.global_scale", global_scale}),
          .out = View("out", out),
          .bias = View("bias", bias),
          .input_scale = View("input_scale", input_scale),
          .activation = mode.function(),
          .norm_weight = View("norm_weight", norm_weight),
          .norm_eps = &eps,
          .norm_offset = static_cast<float>(norm_offset),
          .gated = mode.has(kGated),
          .residual = added.view()},
         mode, rows.view());
}

void general_linear(const Tensor& out, const Tensor& x, const Tensor& weight,
                    const MaybeTensor& scale, const MaybeTensor& zero_point,
                    const MaybeTensor& order, const MaybeTensor& global_scale, int64_t packing,
                    int64_t flags, const MaybeTensor& bias, const MaybeTensor& input_scale) {
  fused_linear(out, x, weight, scale, zero_point, order, global_scale, packing, flags, bias,
               input_scale, {}, 0, 0, {});
}

void linear(const Tensor& out, const Tensor& x, const Tensor& weight, const MaybeTensor& scale,
            int64_t flags, const MaybeTensor& bias) {
  general_linear(out, x, weight, scale, {}, {}, {}, 0, flags, bias, {});
}

void batched_gemm(const Tensor& out, const Tensor& a, const MaybeTensor& a_scale, const Tensor& b,
                  const MaybeTensor& b_scale, int64_t flags) {
  const Input left({"a", a}, {"a.scale", a_scale});
  invoke(gk_batched_gemm, gk_batched_gemm_workspace_size,
         {.a = left, .b = input_b(b, b_scale), .out = View("out", out)}, {flags}, left.data());
}

void grouped_gemm(const Tensor& out, const Tensor& a, const MaybeTensor& a_scale, int64_t a_packing,
                  const Tensor& b, const MaybeTensor& b_scale, const MaybeTensor& b_zero_point,
                  const MaybeTensor& b_order, const MaybeTensor& b_global_scale, int64_t b_packing,
                  int64_t flags, const MaybeTensor& offsets, const MaybeTensor& counts,
                  int64_t expected_rows) {
  const Mode mode{flags};
  const Input left({"a", a}, {"a.scale", a_scale}, {a_packing});
  invoke(gk_grouped_gemm, gk_grouped_gemm_workspace_size,
         {.a = left,
          .b = input_b(b, b_scale, b_zero_point, b_order, b_global_scale, b_packing),
          .out = View("out", out),
          .offsets = View("offsets", offsets),
          .counts = View("counts", counts),
          .expected_rows = expected_rows,
          .zero_unused = mode.has(kFresh)},
         mode, left.data());
}

void grouped_gemm_in_runs(const Tensor& out, const Tensor& a, const MaybeTensor& a_scale,
                          const Tensor& b, const MaybeTensor& b_scale, int64_t flags,
                          const Tensor& row_groups, int64_t run_rows) {
  const Input left({"a", a}, {"a.scale", a_scale});
  invoke(gk_grouped_gemm, gk_grouped_gemm_workspace_size,
         {.a = left,
          .b = input_b(b, b_scale),
          .out = View("out", out),
          .row_groups = View("row_groups", row_groups),
          .run_rows = run_rows},
         {flags}, left.data());
}

void k_grouped_gemm(const Tensor& out, const Tensor& a, const MaybeTensor& a_scale, const Tensor& b,
                    const MaybeTensor& b_scale, int64_t flags, const Tensor& block_ends,
                    const MaybeTensor& c) {
  const Input left({"a", a}, {"a.scale", a_scale});
  const View ends("block_ends", block_ends);
  invoke(gk_k_grouped_gemm, gk_k_grouped_gemm_workspace_size,
         {.a = left,
          .b = input_b(b, b_scale),
          .out = View("out", out),
          .block_ends = ends,
          .c = View("c", c)},
         {flags}, left.data());
}

void k_grouped_gemm_in_series(const Tensor& out, const Tensor& a, const MaybeTensor& a_scale,
                              const Tensor& b, const MaybeTensor& b_scale, int64_t flags,
                              const std::vector<int64_t>& sizes, const MaybeTensor& c) {
  const Input left({"a", a}, {"a.scale", a_scale}), right = input_b(b, b_scale);
  const View result("out", out);
  if (int64_t(sizes.size()) != (result->rank > 0 ? result->sizes[0] : 0))
    raise("ValueError", "sizes must have an entry for each matrix of out");
  invoke(gk_k_grouped_gemm, gk_k_grouped_gemm_workspace_size,
         {.a = left, .b = right, .out = result, .c = View("c", c), .sizes = sizes.data()}, {flags},
         left.data());
}

}  // namespace

// clang-format off
#define PAIRS "Tensor(a!) out, " GK_PAIR("a") ", " GK_PAIR("b") ", int flags"
#define OPERANDS "Tensor(a!) out, " GK_PAIR("a") ", int a_packing, " GK_PARTS("b") ", int flags"

GK_SCHEMAS(ops) {
  ops.def("gemm_out(" PAIRS ", Tensor? bias) -> ()");
  ops.def("gemm_fused_out(" OPERANDS ", Tensor? bias, Tensor? c, float alpha, float beta) -> ()");
  ops.def("linear_out(Tensor(a!) out, Tensor x, " GK_PAIR("weight")
          ", int flags, Tensor? bias) -> ()");
  ops.def("general_linear_out(Tensor(a!) out, Tensor x, " GK_PARTS("weight")
          ", int flags, Tensor? bias, Tensor? input_scale) -> ()");
  ops.def("fused_linear_out(Tensor(a!) out, Tensor x, " GK_PARTS("weight")
          ", int flags, Tensor? bias, Tensor? input_scale, Tensor? norm_weight, float norm_eps, "
          "float norm_offset, Tensor? residual) -> ()");
  ops.def("batched_gemm_out(" PAIRS ") -> ()");
  ops.def("grouped_gemm_out(" OPERANDS
          ", Tensor? offsets, Tensor? counts, int expected_rows) -> ()");
  ops.def("grouped_gemm_in_runs_out(" PAIRS ", Tensor row_groups, int run_rows) -> ()");
  ops.def("k_grouped_gemm_out(" PAIRS ", Tensor block_ends, Tensor? c) -> ()");
  ops.def("k_grouped_gemm_in_series_out(" PAIRS ", int[] sizes, Tensor? c) -> ()");
}
// clang-format on

GK_KERNELS(ops) {
  ops.impl("gemm_out", TORCH_BOX(&gemm));
  ops.impl("gemm_fused_out", TORCH_BOX(&gemm_fused));
  ops.impl("linear_out", TORCH_BOX(&linear));
  ops.impl("general_linear_out", TORCH_BOX(&general_linear));
  ops.impl("fused_linear_out", TORCH_BOX(&fused_linear));
  ops.impl("batched_gemm_out", TORCH_BOX(&batched_gemm));
  ops.impl("grouped_gemm_out", TORCH_BOX(&grouped_gemm));
  ops.impl("grouped_gemm_in_runs_out", TORCH_BOX(&grouped_gemm_in_runs));
  ops.impl("k_grouped_gemm_out", TORCH_BOX(&k_grouped_gemm));
  ops.impl("k_grouped_gemm_in_series_out", TORCH_BOX(&k_grouped_gemm_in_series));
}

}  // namespace gk::binding
