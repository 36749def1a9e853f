// The ops of gemm_kernels/_gemm/sparse.py and _quantize/sparse.py.
#include "library.h"

namespace gk::binding {
namespace {

constexpr int kFresh = 0;  // `out` is new, and not the caller's
constexpr int kGated = 1;

void sparse_gemm(const Tensor& out, const Tensor& a, const MaybeTensor& a_scale, const Tensor& b,
                 const MaybeTensor& b_scale, const Tensor& indices, int64_t flags,
                 const MaybeTensor& bias, const MaybeTensor& c, double alpha, double beta) {
  const Mode mode{flags};
  // A copy would hide from the core any overlap with the caller's `out`.
  const Rows data("a", a, mode.has(kFresh)), scale("a.scale", a_scale, mode.has(kFresh));
  const Input left(data.view(), scale.view());
  invoke(gk_sparse_gemm, gk_sparse_gemm_workspace_size,
         {.a = left,
          .b = Input({"b", b}, {"b.scale", b_scale}),
          .indices = View("indices", indices),
          .out = View("out", out),
          .bias = View("bias", bias),
          .c = View("c", c),
          .alpha = &alpha,
          .beta = &beta,
          .activation = mode.function()},
         mode, left.data());
}

void sparse_linear(const Tensor& out, const Tensor& x, const Tensor& weight,
                   const MaybeTensor& scale, const Tensor& indices, int64_t flags,
                   const MaybeTensor& bias, const MaybeTensor& input_scale,
                   const MaybeTensor& norm_weight, double norm_eps, double norm_offset,
                   const MaybeTensor& residual) {
  const Mode mode{flags};
  const Rows rows("x", x), added("residual", residual);
  const float eps = norm_eps;
  invoke(gk_sparse_linear, gk_sparse_linear_workspace_size,
         {.x = rows.view(),
          .weight = Input({"weight", weight}, {"weight.scale", scale}),
          .indices = View("indices", indices),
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

void sparse_dequantize(const Tensor& out, const Tensor& q, const MaybeTensor& scale,
                       const Tensor& indices, int64_t flags) {
  const Input kept({"q", q}, {"q.scale", scale});
  invoke(gk_sparse_dequantize, gk_sparse_dequantize_workspace_size,
         {.q = kept, .indices = View("indices", indices), .out = View("out", out)}, {flags},
         kept.data());
}

}  // namespace

// clang-format off
#define SPARSE(name) GK_PAIR(name) ", Tensor indices, int flags"

GK_SCHEMAS(ops) {
  ops.def("sparse_gemm_out(Tensor(a!) out, " GK_PAIR("a") ", " SPARSE("b")
          ", Tensor? bias, Tensor? c, float alpha, float beta) -> ()");
  ops.def("sparse_linear_out(Tensor(a!) out, Tensor x, " SPARSE("weight")
          ", Tensor? bias, Tensor? input_scale, Tensor? norm_weight, float norm_eps, "
          "float norm_offset, Tensor? residual) -> ()");
  ops.def("sparse_dequantize_out(Tensor(a!) out, " SPARSE("q") ") -> ()");
}
// clang-format on

GK_KERNELS(ops) {
  ops.impl("sparse_gemm_out", TORCH_BOX(&sparse_gemm));
  ops.impl("sparse_linear_out", TORCH_BOX(&sparse_linear));
  ops.impl("sparse_dequantize_out", TORCH_BOX(&sparse_dequantize));
}

}  // namespace gk::binding
