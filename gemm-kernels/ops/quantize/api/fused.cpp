// gk_norm, gk_quantize_norm and gk_quantize_gated.
#include "abi/entry.h"
#include "abi/gate.h"
#include "abi/overlap.h"
#include "abi/slices.h"
#include "ops/quantize/problem.h"

namespace gk::api {
namespace {

// The result for an input like `model`, with scales that no two rows share.
OperandView read_result(Reader& reader, const gk_operand* given, const View& model) {
  OperandView out = read_operand(reader, {"out", "out.scale"}, given, kFp8, DType::f32);
  require_rows(model, "[..., K]");
  require_shape(out.data, model.shape, "[..., K]", {&model});
  if (!out.scale.present()) bad_value("out.scale is NULL, but the scales are written there");
  out.find_block();
  const bool has_one_row = model.elements == model.shape.last();
  const bool scales_each_row = out.scale.shape == model.shape.with_last(out.scale.shape.last());
  if (model.elements > 0 && (out.col_shift == 0 || !(has_one_row || scales_each_row))) {
    bad_value("out.scale has shape ", out.scale.shape.text(), " for data of shape ",
              model.shape.text(), ", but a block must be 32, 64, 128 or all elements of one row");
  }
  return out;
}

// A plain result has x's type.
OperandView read_result(Reader& reader, const gk_tensor* given, const View& model) {
  OperandView out;
  out.data = reader.required("out", given, kPlainFloats);
  require_rows(model, "[..., K]");
  require_same_type(out.data, model);
  require_shape(out.data, model.shape, "[..., K]", {&model});
  return out;
}

class Norm final : public Operation {
 public:
  explicit Norm(const gk_quantize_norm_args& args) : Norm(args, 0.0f) {
    shared_.power_of_two = args.power_of_two != 0;
  }
  explicit Norm(const gk_norm_args& args) : Norm(args, args.weight_offset) {}

  template <class Args>
  Norm(const Args& args, float weight_offset)
      : x_(reader_.required("x", args.x, kPlainFloats)),
        residual_(reader_.optional("residual", args.residual, kPlainFloats)),
        sum_(reader_.optional("sum", args.sum, kPlainFloats)),
        out_(read_result(reader_, args.out, x_)) {
    const View weight = reader_.optional("weight", args.weight, kPlainFloats);
    const View bias = reader_.optional("bias", args.bias, kPlainFloats);
    if (residual_.present() != sum_.present()) {
      bad_value("only one of residual and sum is given; pass both or neither");
    }
    for (const View* like_x : {&residual_, &sum_}) {
      require_same_type(*like_x, x_);
      require_shape(*like_x, x_.shape, "[..., K]", {&x_});
    }
    for (const View* terms : {&weight, &bias})
      require_shape(*terms, {x_.shape.last()}, "[K]", {&x_});
    if (weight_offset != 0.0f && !weight.present())
      bad_value("weight_offset is given, but no weight");
    shared_.eps = read_eps("eps", args.eps);
    shared_.weight_offset = read_finite("weight_offset", weight_offset);

    require_writable(out_.data, {&x_, &residual_, &sum_, &weight, &bias});
    require_writable(out_.scale, {&x_, &residual_, &sum_, &weight, &bias, &out_.data});
    if (sum_.present()) {
      require_writable(sum_, {&weight, &bias});
      for (const View* input : {&x_, &residual_}) {
        if (!same_view(*input, sum_)) require_writable(sum_, {input});
      }
    }
    shared_.weight = weight.matrix();
    shared_.bias = bias.matrix();
    shared_.centered = args.subtract_mean != 0;
  }

  void solve(Call& call) const override {
    if (x_.elements == 0) return;
    const Slices slices({&x_, &residual_, &sum_}, &out_, /*use_batches=*/true);
    slices.for_each(call, [&](int64_t slice) {
      NormProblem problem = shared_;
      problem.x = slices.matrix(x_, slice);
      problem.residual = slices.matrix(residual_, slice);
      problem.sum = slices.matrix(sum_, slice);
      problem.out = slices.operand(slice);
      GK_BACKEND(call, quantize_norm)(problem, call);
    });
  }

 private:
  View x_, residual_, sum_;
  OperandView out_;
  NormProblem shared_;  // what all slices have in common
};

class QuantizeGated final : public Operation {
 public:
  explicit QuantizeGated(const gk_quantize_gated_args& args)
      : gate_(reader_.required("gate", args.gate, kPlainFloats)),
        up_(reader_.required("up", args.up, kPlainFloats)),
        out_(read_result(reader_, args.out, gate_)),
        gating_(read_gate(args.activation)),
        power_of_two_(args.power_of_two != 0) {
    require_same_type(up_, gate_);
    require_shape(up_, gate_.shape, "[..., K]", {&gate_});
    require_writable(out_.data, {&gate_, &up_});
    require_writable(out_.scale, {&gate_, &up_, &out_.data});
  }

  void solve(Call& call) const override {
    if (gate_.elements == 0) return;
    const Slices slices({&gate_, &up_}, &out_, /*use_batches=*/true);
    slices.for_each(call, [&](int64_t slice) {
      GK_BACKEND(call, quantize_gated)({slices.matrix(gate_, slice), slices.matrix(up_, slice),
                                        slices.operand(slice), gating_, power_of_two_},
                                       call);
    });
  }

 private:
  View gate_, up_;
  OperandView out_;
  Gate gating_;
  bool power_of_two_;
};

}  // namespace
}  // namespace gk::api

GK_DEFINE_ENTRY_POINTS(norm, gk::api::Norm)
GK_DEFINE_ENTRY_POINTS(quantize_norm, gk::api::Norm)
GK_DEFINE_ENTRY_POINTS(quantize_gated, gk::api::QuantizeGated)
