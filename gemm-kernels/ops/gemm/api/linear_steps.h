// What a linear layer's call has beside its input and weight, whatever form that weight has.
#pragma once

#include "abi/entry.h"
#include "abi/overlap.h"
#include "abi/slices.h"
#include "ops/gemm/linear.h"

namespace gk::api {

class LinearSteps {
 public:
  template <class Args>
  LinearSteps(Reader& reader, const Args& args)
      : bias_(reader.optional("bias", args.bias, kPlainFloats)),
        input_scale_(reader.optional("input_scale", args.input_scale, kScaleTypes)),
        residual_(reader.optional("residual", args.residual, kPlainFloats)),
        out_(reader.required("out", args.out, args.gated ? kPlainFloats : kFloats)),
        activation_(read_activation(args.activation)) {
    require_unused(args.reserved);
    norm_weight_ = reader.optional("norm_weight", args.norm_weight, kPlainFloats);
  }

  const View& bias() const { return bias_; }
  const View& out() const { return out_; }

  void require_input_type(const View& x, const View& weight) const {
    if (!is_quantized(weight.type)) {
      if (!is_packed(weight.type)) require_same_type(weight, x);
      if (input_scale_.present()) {
        bad_value("input_scale is given, but x is quantised only for an FP8 or int8 weight, ",
                  "and weight is ", name_of(weight.type));
      }
    }
    if (input_scale_.present() && input_scale_.elements != 1) {
      bad_value("input_scale has shape ", input_scale_.shape.text(), ", but must be one element");
    }
  }

  // Once the shapes of the product itself are checked.
  template <class Args>
  void read_steps(const Args& args, const View& x, const OperandView& weight) {
    require_shape(norm_weight_, {x.shape.last()}, "[K]", {&x});
    require_shape(residual_, out_.shape, "[..., N]", {&x, &weight.data});
    if (residual_.present() && (args.gated || activation_ != Activation::none)) {
      bad_value("residual is given beside a gate or an activation; add it in a step of its own");
    }
    if (args.norm_offset != 0.0f && !norm_weight_.present())
      bad_value("norm_offset is given, but no norm_weight");
    require_writable(out_, {&x, &weight.data, &weight.scale, &weight.zero_point, &weight.order,
                            &weight.global_scale, &bias_, &input_scale_, &norm_weight_});
    if (residual_.present() && !same_view(residual_, out_)) require_writable(out_, {&residual_});
    norm_ = {norm_weight_.matrix(), read_eps("norm_eps", args.norm_eps),
             read_finite("norm_offset", args.norm_offset)};
    if (args.gated) {
      gating_ =
          Gate{.activation = activation_ == Activation::none ? Activation::silu : activation_};
      activation_ = Activation::none;
    }
  }

  // Calls `solve(layer)` for each slice of the leading axes.
  template <class Solve>
  void for_each_layer(const View& x, const OperandView& weight, Call& call, Solve solve) const {
    if (out_.elements == 0) return;
    const Slices slices({&out_, &x, &residual_}, nullptr);
    slices.for_each(call, [&](int64_t slice) {
      LinearProblem layer = {slices.matrix(x, slice), norm_, {}, {}, gating_};
      if (input_scale_.present()) layer.fixed_scale = {input_scale_.at(0), input_scale_.type};
      GemmProblem& product = layer.product;
      product.a = room_for_input(layer, weight, call);
      product.b = weight.operand();
      product.b_packing = weight.packing();
      product.out = slices.matrix(out_, slice);
      product.c = slices.matrix(residual_, slice);
      product.bias = bias_.matrix();
      product.activation = activation_;
      solve(layer);
    });
  }

 private:
  Operand room_for_input(const LinearProblem& layer, const OperandView& weight, Call& call) const {
    const Matrix& x = layer.x;
    if (!is_quantized(weight.data.type))
      return {norm_.weight.present() ? take_rows(x.type, x.rows, x.cols, call) : x, {}};
    Operand input = {take_rows(weight.data.type, x.rows, x.cols, call), {}};
    if (x.cols == 0) return input;

    Scales& scales = input.scales;
    const bool is_fixed = input_scale_.present();
    if (is_fixed && is_fp8(weight.data.type)) {
      scales = layer.fixed_scale;
    } else {
      scales.col_shift = is_fixed ? kWholeAxis : weight.col_shift;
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

  View bias_, input_scale_, residual_, out_, norm_weight_;
  Activation activation_;
  InputNorm norm_;
  std::optional<Gate> gating_;
};

}  // namespace gk::api
