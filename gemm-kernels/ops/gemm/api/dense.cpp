// gk_gemm and gk_linear.
#include "abi/entry.h"
#include "abi/overlap.h"
#include "abi/slices.h"
#include "ops/gemm/linear.h"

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
        bias_(reader_.optional("bias", args.bias, kPlainFloats)),
        input_scale_(reader_.optional("input_scale", args.input_scale, kScaleTypes)),
        residual_(reader_.optional("residual", args.residual, kPlainFloats)),
        out_(reader_.required("out", args.out, args.gated ? kPlainFloats : kFloats)),
        activation_(read_activation(args.activation)) {
    require_unused(args.reserved);
    const View norm_weight = reader_.optional("norm_weight", args.norm_weight, kPlainFloats);
    if (!is_quantized(weight_.data.type)) {
      if (!is_packed(weight_.data.type)) require_same_type(weight_.data, x_);
      if (input_scale_.present()) {
        bad_value("input_scale is given, but x is quantised only for an FP8 or int8 weight, ",
                  "and weight is ", name_of(weight_.data.type));
      }
    }
    if (input_scale_.present() && input_scale_.elements != 1) {
      bad_value("input_scale has shape ", input_scale_.shape.text(), ", but must be one element");
    }
    require_dense_shapes(x_, weight_, bias_, out_, args.gated);
    require_shape(norm_weight, {x_.shape.last()}, "[K]", {&x_});
    require_shape(residual_, out_.shape, "[..., N]", {&x_, &weight_.data});
    if (residual_.present() && (args.gated || activation_ != Activation::none)) {
      bad_value("residual is given beside a gate or an activation; add it in a step of its own");
    }
    if (args.norm_offset != 0.0f && !norm_weight.present())
      bad_value("norm_offset is given, but no norm_weight");
    require_writable(out_, {&x_, &weight_.data, &weight_.scale, &weight_.zero_point, &weight_.order,
                            &weight_.global_scale, &bias_, &input_scale_, &norm_weight});
    if (residual_.present() && !same_view(residual_, out_)) require_writable(out_, {&residual_});
    norm_ = {norm_weight.matrix(), read_eps("norm_eps", args.norm_eps),
             read_finite("norm_offset", args.norm_offset)};
    if (args.gated) {
      gating_ =
          Gate{.activation = activation_ == Activation::none ? Activation::silu : activation_};
      activation_ = Activation::none;
    }
  }

  void solve(Call& call) const override {
    if (out_.elements == 0) return;
    const Slices slices({&out_, &x_, &residual_}, nullptr);
    slices.for_each(call, [&](int64_t slice) {
      LinearProblem layer = {slices.matrix(x_, slice), norm_, {}, {}, gating_};
      if (input_scale_.present()) layer.fixed_scale = {input_scale_.at(0), input_scale_.type};
      GemmProblem& product = layer.product;
      product.a = room_for_input(layer, call);
      product.b = weight_.operand();
      product.b_packing = weight_.packing();
      product.out = slices.matrix(out_, slice);
      product.c = slices.matrix(residual_, slice);
      product.bias = bias_.matrix();
      product.activation = activation_;
      GK_BACKEND(call, linear)(layer, call);
    });
  }

 private:
  Operand room_for_input(const LinearProblem& layer, Call& call) const {
    const Matrix& x = layer.x;
    if (!is_quantized(weight_.data.type))
      return {norm_.weight.present() ? take_rows(x.type, x.rows, x.cols, call) : x, {}};
    Operand input = {take_rows(weight_.data.type, x.rows, x.cols, call), {}};
    if (x.cols == 0) return input;

    Scales& scales = input.scales;
    const bool is_fixed = input_scale_.present();
    if (is_fixed && is_fp8(weight_.data.type)) {
      scales = layer.fixed_scale;
    } else {
      scales.col_shift = is_fixed ? kWholeAxis : weight_.col_shift;
      const int64_t blocks = ((x.cols - 1) >> scales.col_shift) + 1;
      const int64_t run = round_up<int64_t>(x.rows, 4);  // which products read as vectors
      scales.data = call.take(blocks * run * sizeof(float));
      scales.type = DType::f32;
      scales.row_shift = x.rows > 1 ? 0 : kWholeAxis;
      scales.row_stride = x.rows > 1 ? 1 : 0;
      scales.col_stride = blocks > 1 ? run : 0;
    }
    return input;
  }

  View x_;
  OperandView weight_;
  View bias_, input_scale_, residual_, out_;
  Activation activation_;
  InputNorm norm_;
  std::optional<Gate> gating_;
};

}  // namespace
}  // namespace gk::api

GK_DEFINE_ENTRY_POINTS(gemm, gk::api::Gemm)
GK_DEFINE_ENTRY_POINTS(linear, gk::api::Linear)
