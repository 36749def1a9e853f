// gk_gated_norm and its backward pass.
#include "ops/mamba/api/tensors.h"

namespace gk::api {
namespace {

struct NormViews {
  const View &x, &weight, &bias, &z;
  mamba::NormInputs in;

  NormViews(Tensors& tensors, const gk_gated_norm_inputs& args)
      : x(tensors.required("x", args.x)),
        weight(tensors.required("weight", args.weight)),
        bias(tensors.optional("bias", args.bias)),
        z(tensors.optional("z", args.z)) {
    require_unused(args.reserved);
    if (x.shape.rank < 1 || x.shape.rank > 3) require_rank(x, 3, "[..., C], of 1 to 3 axes");
    const int64_t cols = x.shape.last();
    for (const View* view : {&weight, &bias}) require_shape(*view, {cols}, "[C]", {&x});
    require_shape(z, x.shape, "x's shape", {&x});
    in.size = args.group_size == 0 ? larger<int64_t>(cols, 1) : args.group_size;
    if (in.size < 0 || cols % in.size != 0) {
      bad_value("group_size is ", in.size, ", but must divide x's ", cols, " columns");
    }
    in.batch = x.shape.last(2), in.rows = x.shape.last(1), in.groups = cols / in.size;
    in.eps = read_eps("eps", args.eps);
    in.gates_input = z.present() && !args.norm_before_gate;
    in.gates_output = z.present() && args.norm_before_gate;
    in.x = grouped(x), in.weight = grouped(weight), in.bias = grouped(bias), in.z = grouped(z);
  }

  mamba::Array grouped(const View& view) const {
    const int rank = view.shape.rank;
    return split(array_of(view, {rank - 3, rank - 2, kNoAxis, rank - 1}), 2, in.size);
  }
};

class GatedNorm final : public Operation {
 public:
  explicit GatedNorm(const gk_gated_norm_args& args) {
    Tensors tensors(reader_);
    const NormViews v(tensors, read_struct("inputs", args.inputs));
    problem_ = {v.in, v.grouped(tensors.result_like(v.x, "out", args.out))};
  }

  void solve(Call& call) const override { GK_BACKEND(call, gated_norm)(problem_, call); }

 private:
  mamba::Norm problem_;
};

class GatedNormBackward final : public Operation {
 public:
  explicit GatedNormBackward(const gk_gated_norm_backward_args& args) {
    Tensors tensors(reader_);
    const NormViews v(tensors, read_struct("inputs", args.inputs));
    problem_ = {v.in,
                v.grouped(tensors.like(v.x, "d_out", args.d_out)),
                v.grouped(tensors.result_like(v.x, "d_x", args.d_x)),
                v.grouped(tensors.result_like(v.weight, "d_weight", args.d_weight)),
                v.grouped(tensors.result_like(v.bias, "d_bias", args.d_bias)),
                v.grouped(tensors.result_like(v.z, "d_z", args.d_z))};
  }

  void solve(Call& call) const override { GK_BACKEND(call, gated_norm_backward)(problem_, call); }

 private:
  mamba::NormBackward problem_;
};

}  // namespace
}  // namespace gk::api

GK_DEFINE_ENTRY_POINTS(gated_norm, gk::api::GatedNorm)
GK_DEFINE_ENTRY_POINTS(gated_norm_backward, gk::api::GatedNormBackward)
