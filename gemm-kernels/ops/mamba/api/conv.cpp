// gk_causal_conv, its backward pass, and gk_causal_conv_update.
#include "ops/mamba/api/tensors.h"

namespace gk::api {
namespace {

mamba::Array by_channel(const View& view) { return array_of(view, {kNoAxis, 0, 1, kNoAxis}); }

// The tensors that every call has. `x` has two or three axes.
mamba::ConvInputs read_filter(const View& x, const View& weight, const View& bias,
                              gk_activation activation) {
  const int64_t channels = x.shape.sizes[1], width = weight.shape.last();
  require_rank(weight, 2, "[C, W]");
  require_shape(weight, {channels, width}, "[C, W]", {&x});
  if (width < 2 || width > mamba::kMostTaps) {
    bad_value("weight has width ", width, ", but must have 2 to ", mamba::kMostTaps);
  }
  require_shape(bias, {channels}, "[C]", {&x});
  if (activation != GK_NO_ACTIVATION && activation != GK_SILU) {
    bad_value("activation is ", activation, ", but must be 0 or GK_SILU");
  }
  return {x.shape.sizes[0],
          channels,
          x.shape.rank == 3 ? x.shape.last() : 1,
          int(width),
          activation == GK_SILU,
          array_of(x),
          by_channel(weight),
          by_channel(bias),
          {},
          {}};
}

struct ConvViews {
  const View &x, &weight, &bias, &seq_idx, &initial;
  mamba::ConvInputs inputs;

  ConvViews(Tensors& tensors, const gk_conv_inputs& args)
      : x(tensors.required("x", args.x)),
        weight(tensors.required("weight", args.weight)),
        bias(tensors.optional("bias", args.bias)),
        seq_idx(tensors.optional("seq_idx", args.seq_idx, kIndexTypes)),
        initial(tensors.optional("initial_states", args.initial_states)) {
    require_unused(args.reserved);
    require_rank(x, 3, "[B, C, T]");
    inputs = read_filter(x, weight, bias, args.activation);
    require_shape(seq_idx, {inputs.batch, inputs.tokens}, "[B, T]", {&x});
    inputs.seq_idx = array_of(seq_idx);
    inputs.initial = states(initial);
  }

  mamba::Array states(const View& view) const {
    require_shape(view, x.shape.with_last(inputs.width - 1), "[B, C, W - 1]", {&x, &weight});
    return array_of(view);
  }
};

class CausalConv final : public Operation {
 public:
  explicit CausalConv(const gk_causal_conv_args& args) {
    Tensors tensors(reader_);
    const ConvViews in(tensors, read_struct("inputs", args.inputs));
    problem_ = {in.inputs, array_of(tensors.result_like(in.x, "out", args.out)),
                in.states(tensors.written(tensors.optional("final_states", args.final_states)))};
  }

  void solve(Call& call) const override { GK_BACKEND(call, causal_conv)(problem_, call); }

 private:
  mamba::Conv problem_;
};

class CausalConvBackward final : public Operation {
 public:
  explicit CausalConvBackward(const gk_causal_conv_backward_args& args) {
    Tensors tensors(reader_);
    const ConvViews in(tensors, read_struct("inputs", args.inputs));
    problem_ = {
        in.inputs,
        array_of(tensors.like(in.x, "d_out", args.d_out)),
        in.states(tensors.optional("d_final_states", args.d_final_states)),
        array_of(tensors.result_like(in.x, "d_x", args.d_x)),
        by_channel(tensors.result_like(in.weight, "d_weight", args.d_weight)),
        by_channel(tensors.result_like(in.bias, "d_bias", args.d_bias)),
        array_of(tensors.result_like(in.initial, "d_initial_states", args.d_initial_states))};
  }

  void solve(Call& call) const override { GK_BACKEND(call, causal_conv_backward)(problem_, call); }

 private:
  mamba::ConvBackward problem_;
};

class CausalConvUpdate final : public Operation {
 public:
  explicit CausalConvUpdate(const gk_causal_conv_update_args& args) {
    Tensors tensors(reader_);
    const View& x = tensors.required("x", args.x);
    const View& weight = tensors.required("weight", args.weight);
    const View& bias = tensors.optional("bias", args.bias);
    const View& positions = tensors.optional("cache_seqlens", args.cache_seqlens, kIndexTypes);
    const View& indices =
        tensors.optional("conv_state_indices", args.conv_state_indices, kIndexTypes);
    const View& state = tensors.written(tensors.required("conv_state", args.conv_state));
    require_unused(args.reserved);
    if (x.shape.rank != 2) require_rank(x, 3, "[B, C] or [B, C, T]");
    const mamba::ConvInputs in = read_filter(x, weight, bias, args.activation);
    require_rank(state, 3, "[slots, C, L]");
    const int64_t length = state.shape.last();
    require_shape(state, {state.shape.last(2), in.channels, length}, "[slots, C, L]", {&x});
    if (length < in.width - 1) {
      bad_value("conv_state holds ", length, " tokens, but must hold at least ", in.width - 1,
                ", since weight has width ", in.width);
    }
    require_shape(positions, {in.batch}, "[B]", {&x});
    problem_ = {in,
                array_of(tensors.result_like(x, "out", args.out)),
                array_of(state),
                array_of(positions),
                length,
                read_slots(state, indices, x)};
  }

  void solve(Call& call) const override { GK_BACKEND(call, causal_conv_update)(problem_, call); }

 private:
  mamba::ConvUpdate problem_;
};

}  // namespace
}  // namespace gk::api

GK_DEFINE_ENTRY_POINTS(causal_conv, gk::api::CausalConv)
GK_DEFINE_ENTRY_POINTS(causal_conv_backward, gk::api::CausalConvBackward)
GK_DEFINE_ENTRY_POINTS(causal_conv_update, gk::api::CausalConvUpdate)
