// gk_sparse_gemm, gk_sparse_linear and gk_sparse_dequantize.
#include "abi/entry.h"
#include "abi/overlap.h"
#include "abi/slices.h"
#include "ops/gemm/api/linear_steps.h"
#include "ops/sparse/problem.h"

namespace gk::api {
namespace {

constexpr Types kSparseTypes = kFp8 | DType::f16 | DType::bf16 | DType::i8;

void require_wide_blocks(const OperandView& operand) {
  if (operand.col_shift >= kLeastSparseShift) return;
  bad_value(operand.scale.name, " has shape ", operand.scale.shape.text(),
            ", a scale for each column, but with 2:4 sparsity a block must span 32 or more");
}

struct SparseWeight : OperandView {
  View indices;
  int64_t n, k;

  SparseWeight(Reader& reader, OperandNames names, const gk_operand* kept, const gk_tensor* places)
      : OperandView(read_operand(reader, names, kept, kSparseTypes)),
        indices(reader.required("indices", places, DType::u8)),
        n(data.shape.last(1)),
        k(2 * data.shape.last()) {
    require_rank(data, 2, "[N, K / 2]");
    if (k % 4 != 0) {
      bad_value(data.name, " has shape ", data.shape.text(),
                ", but must be [N, K / 2] with K a multiple of 4");
    }
    require_shape(indices, {n, ceil_div<int64_t>(k, 8)}, "[N, ceil(K / 8)]", {&data});
    find_block({n, k});
    require_wide_blocks(*this);
  }

  void require_product(const View& a, const View& bias, const View& out, bool gated) const {
    require_rows(a, "[..., K]");
    if (a.shape.last() != k) {
      bad_value(data.name, " stands for a matrix of shape ", Shape{n, k}.text(),
                ", but that must be [N, K] with K = ", a.shape.last(), ", since ", a.name,
                " has shape ", a.shape.text());
    }
    require_shape(bias, {n}, "[N]", {&data});
    if (gated && n % 2 != 0)
      bad_value(data.name, " has ", n, " rows, but with a gate N must be even");
    require_shape(out, a.shape.with_last(gated ? n / 2 : n), gated ? "[..., N / 2]" : "[..., N]",
                  {&a, &data});
    require_writable(out, {&a, &data, &scale, &indices, &bias});
  }
};

class SparseGemm final : public Operation {
 public:
  explicit SparseGemm(const gk_sparse_gemm_args& args)
      : a_(read_operand(reader_, kANames, args.a, kSparseTypes)),
        b_(reader_, {"b", "b.scale"}, args.b, args.indices),
        bias_(reader_.optional("bias", args.bias, bias_types(a_.data))),
        c_(reader_.optional("c", args.c, result_types(a_.data))),
        out_(reader_.required("out", args.out, result_types(a_.data))),
        alpha_(args.alpha ? *args.alpha : 1.0),
        beta_(args.beta ? *args.beta : 1.0),
        activation_(read_activation(args.activation)) {
    require_unused(args.reserved);
    require_product_types(a_, b_, out_);
    b_.require_product(a_.data, bias_, out_, false);
    a_.find_block();
    require_wide_blocks(a_);
    require_writable(out_, {&a_.scale});
    require_shape(c_, out_.shape, "[..., N]", {&out_});
    if (c_.present() && !same_view(c_, out_)) require_writable(out_, {&c_});
    if (float(beta_) == 0.0f) c_ = View();
  }

  void solve(Call& call) const override {
    if (out_.elements == 0) return;
    const Slices slices({&out_, &c_}, &a_);
    slices.for_each(call, [&](int64_t slice) {
      const GemmProblem product = {.a = slices.operand(slice),
                                   .b = b_.operand(),
                                   .out = slices.matrix(out_, slice),
                                   .c = slices.matrix(c_, slice),
                                   .bias = bias_.matrix(),
                                   .alpha = float(alpha_),
                                   .beta = float(beta_),
                                   .activation = activation_,
                                   .groups = {},
                                   .alpha64 = alpha_,
                                   .beta64 = beta_};
      GK_BACKEND(call, sparse_gemm)({product, b_.indices.matrix()}, call);
    });
  }

 private:
  OperandView a_;
  SparseWeight b_;
  View bias_, c_, out_;
  double alpha_, beta_;
  Activation activation_;
};

class SparseLinear final : public Operation {
 public:
  explicit SparseLinear(const gk_sparse_linear_args& args)
      : x_(reader_.required("x", args.x, kPlainFloats)),
        weight_(reader_, {"weight", "weight.scale"}, args.weight, args.indices),
        steps_(reader_, args) {
    steps_.require_input_type(x_, weight_.data);
    weight_.require_product(x_, steps_.bias(), steps_.out(), args.gated);
    steps_.read_steps(args, x_, weight_);
  }

  void solve(Call& call) const override {
    steps_.for_each_layer(x_, weight_, call, [&](const LinearProblem& layer) {
      linear_in_passes(layer, call, [&](const GemmProblem& product) {
        GK_BACKEND(call, sparse_gemm)({product, weight_.indices.matrix()}, call);
      });
    });
  }

 private:
  View x_;
  SparseWeight weight_;
  LinearSteps steps_;
};

class SparseDequantize final : public Operation {
 public:
  explicit SparseDequantize(const gk_sparse_dequantize_args& args)
      : q_(reader_, {"q", "q.scale"}, args.q, args.indices),
        out_(reader_.required("out", args.out, kPlainFloats)) {
    require_shape(out_, {q_.n, q_.k}, "[N, K]", {&q_.data});
    require_writable(out_, {&q_.data, &q_.scale, &q_.indices});
  }

  void solve(Call& call) const override {
    if (out_.elements == 0) return;
    GK_BACKEND(call, sparse_dequantize)({q_.operand(), q_.indices.matrix(), out_.matrix()}, call);
  }

 private:
  SparseWeight q_;
  View out_;
};

}  // namespace
}  // namespace gk::api

GK_DEFINE_ENTRY_POINTS(sparse_gemm, gk::api::SparseGemm)
GK_DEFINE_ENTRY_POINTS(sparse_linear, gk::api::SparseLinear)
GK_DEFINE_ENTRY_POINTS(sparse_dequantize, gk::api::SparseDequantize)
