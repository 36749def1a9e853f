// gk_gemm and gk_linear.
#include "abi/entry.h"
#include "abi/overlap.h"
#include "abi/slices.h"
#include "ops/gemm/api/linear_steps.h"

namespace gk::api {
namespace {

void require_dense_shapes(const View& a, OperandView& b, const View& bias, const View& out,
                          bool gated = false) {
  require_rows(a, "[..., K]");
  require_rank(b.data, 2, "[N, K]");
  const int64_t n = b.data.shape.sizes[0], k = a.shape.last();
  if (b.data.shape.last() != k) {
    bad_value(b.data.name, " has shape ", b.data.shape.text(), ", but must be [N, K] with K = ", k,
              ", since ", a.name, " has shape ", a.shape.text(),
              n == k ? "; pass a [K, N] matrix transposed" : "");
  }
  b.find_block();
  require_compute_type(b, a);
  require_shape(bias, {n}, "[N]", {&b.data});
  if (gated && n % 2 != 0) {
    bad_value(b.data.name, " has shape ", b.data.shape.text(), ", but with a gate N must be even");
  }
  require_shape(out, a.shape.with_last(gated ? n / 2 : n), gated ? "[..., N / 2]" : "[..., N]",
                {&a, &b.data});
}

double read_factor(const char* name, const float* narrow, const double* wide) {
  if (narrow && wide) bad_value("both ", name, " and ", name, "64 are given; pass one of them");
  return wide ? *wide : narrow ? *narrow : 1.0;
}

class Gemm final : public Operation {
 public:
  explicit Gemm(const gk_gemm_args& args)
      : a_(read_operand(reader_, kANames, args.a, kATypes)),
        b_(read_operand(reader_, kBNames, args.b, kBTypes)),
        bias_(reader_.optional("bias", args.bias, bias_types(a_.data))),
        c_(reader_.optional("c", args.c, result_types(a_.data))),
        out_(reader_.required("out", args.out, result_types(a_.data))),
        alpha_(read_factor("alpha", args.alpha, args.alpha64)),
        beta_(read_factor("beta", args.beta, args.beta64)),
        activation_(read_activation(args.activation)) {
    require_unused(args.reserved);
    require_product_types(a_, b_, out_);
    require_dense_shapes(a_.data, b_, bias_, out_);
    a_.find_block();
    require_shape(c_, out_.shape, "[..., N]", {&a_.data, &b_.data});
    require_writable(out_, {&a_.data, &a_.scale, &b_.data, &b_.scale, &b_.zero_point, &b_.order,
                            &b_.global_scale, &bias_});
    if (c_.present() && !same_view(c_, out_)) require_writable(out_, {&c_});
    if (float(beta_) == 0.0f) c_ = View();
  }

  void solve(Call& call) const override {
    if (out_.elements == 0) return;
    const Slices slices({&out_, &c_}, &a_);
    slices.for_each(call, [&](int64_t slice) {
      GK_BACKEND(call, gemm)({.a = slices.operand(slice),
                              .b = b_.operand(),
                              .out = slices.matrix(out_, slice),
                              .c = slices.matrix(c_, slice),
                              .bias = bias_.matrix(),
                              .alpha = float(alpha_),
                              .beta = float(beta_),
                              .activation = activation_,
                              .groups = {},
                              .b_packing = b_.packing(),
                              .alpha64 = alpha_,
                              .beta64 = beta_},
                             call);
    });
  }

 private:
  OperandView a_, b_;
  View bias_, c_, out_;
  double alpha_, beta_;
  Activation activation_;
};

class Linear final : public Operation {
 public:
  explicit Linear(const gk_linear_args& args)
      : x_(reader_.required("x", args.x, kPlainFloats)),
        weight_(read_operand(
            reader_,
            {"weight", "weight.scale", "weight.zero_point", "weight.order", "weight.global_scale"},
            args.weight, kWeightTypes)),
        steps_(reader_, args) {
    steps_.require_input_type(x_, weight_.data);
    require_dense_shapes(x_, weight_, steps_.bias(), steps_.out(), args.gated);
    steps_.read_steps(args, x_, weight_);
  }

  void solve(Call& call) const override {
    steps_.for_each_layer(x_, weight_, call, [&](const LinearProblem& layer) {
      GK_BACKEND(call, linear)(layer, call);
    });
  }

 private:
  View x_;
  OperandView weight_;
  LinearSteps steps_;
};

}  // namespace
}  // namespace gk::api

GK_DEFINE_ENTRY_POINTS(gemm, gk::api::Gemm)
GK_DEFINE_ENTRY_POINTS(linear, gk::api::Linear)
