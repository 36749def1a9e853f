// gk_quantize and gk_dequantize.
#include <limits>

#include "abi/entry.h"
#include "abi/overlap.h"
#include "abi/slices.h"
#include "ops/quantize/problem.h"

namespace gk::api {
namespace {

float read_amax_floor(double given) {
  if (given == 0.0) return kAmaxFloor;
  if (given >= 1e-30 && given <= std::numeric_limits<float>::max()) return given;
  bad_value("amax_floor is ", given, ", but must be a finite float of at least 1e-30, or 0");
}

class Quantize final : public Operation {
 public:
  explicit Quantize(const gk_quantize_args& args)
      : x_(reader_.required("x", args.x, kPlainFloats)),
        out_(read_operand(reader_, {"out", "out.scale"}, args.out, kFp8 | DType::i8, DType::f32)),
        power_of_two_(args.power_of_two != 0),
        amax_floor_(read_amax_floor(args.amax_floor)) {
    require_rows(x_, "[..., K]");
    require_shape(out_.data, x_.shape, "[..., K]", {&x_});
    if (!out_.scale.present()) bad_value("out.scale is NULL, but quantize writes the scales there");
    out_.find_block();
    if (out_.scale.elements == 1 && x_.elements > x_.shape.last(1) * x_.shape.last(0)) {
      bad_value("out.scale is a single element, but x has shape ", x_.shape.text(),
                "; give each matrix a scale, or merge x's leading axes into its rows");
    }
    require_writable(out_.data, {&x_});
    require_writable(out_.scale, {&x_, &out_.data});
  }

  void solve(Call& call) const override {
    if (x_.elements == 0) return;
    const Slices slices({&x_}, &out_, /*use_batches=*/true);
    slices.for_each(call, [&](int64_t slice) {
      GK_BACKEND(call, quantize)(
          {slices.matrix(x_, slice), slices.operand(slice), power_of_two_, amax_floor_}, call);
    });
  }

 private:
  View x_;
  OperandView out_;
  bool power_of_two_;
  float amax_floor_;
};

class Dequantize final : public Operation {
 public:
  explicit Dequantize(const gk_dequantize_args& args)
      : q_(read_operand(reader_, {"q", "q.scale", "q.zero_point", "q.order", "q.global_scale"},
                        args.q, kFp8 | kByteIntegers | kPackedWeights)),
        out_(reader_.required("out", args.out, kPlainFloats)) {
    require_rows(q_.data, "[..., K]");
    q_.find_block();
    require_shape(out_, q_.data.shape, "[..., K]", {&q_.data});
    require_writable(out_, {&q_.data, &q_.scale, &q_.zero_point, &q_.order, &q_.global_scale});
  }

  void solve(Call& call) const override {
    if (out_.elements == 0) return;
    if (q_.has_packing()) {  // which comes with one stack at most
      return GK_BACKEND(call, dequantize)({q_.operand(), out_.matrix(), q_.packing()}, call);
    }
    const Slices slices({&out_}, &q_, /*use_batches=*/true);
    slices.for_each(call, [&](int64_t slice) {
      GK_BACKEND(call, dequantize)({slices.operand(slice), slices.matrix(out_, slice)}, call);
    });
  }

 private:
  OperandView q_;
  View out_;
};

}  // namespace
}  // namespace gk::api

GK_DEFINE_ENTRY_POINTS(quantize, gk::api::Quantize)
GK_DEFINE_ENTRY_POINTS(dequantize, gk::api::Dequantize)
