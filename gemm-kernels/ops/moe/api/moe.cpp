// gk_moe.
#include "abi/entry.h"
#include "abi/gate.h"
#include "abi/overlap.h"
#include "abi/slices.h"
#include "ops/moe/api/callers_gate.h"
#include "ops/moe/problem.h"

namespace gk::api {
namespace {

// Which of gate_up's 2I rows make up the gate half (0) or the up half (1).
struct Half {
  int64_t first, step, count;

  Half(int which, int64_t inner, bool interleaved)
      : first(interleaved ? which : which * inner), step(interleaved ? 2 : 1), count(inner) {}

  Matrix of_rows(const View& view) const {
    Matrix matrix = view.matrix();
    matrix.data = view.at(first * view.stride(1));
    matrix.rows = count;
    matrix.row_stride *= step;
    return with_dense_unit_axes(matrix);
  }

  Matrix of_bias(const View& view) const {
    if (!view.present()) return {};
    Matrix matrix = view.row_per_batch();
    matrix.data = view.at(first * view.stride(0));
    matrix.cols = count;
    matrix.col_stride *= step;
    return with_dense_unit_axes(matrix);
  }
};

void require_same_kind(const View& down, const View& gate_up) {
  const auto both_are = [&](Types types) {
    return types.has(down.type) && types.has(gate_up.type);
  };
  if (down.type == gate_up.type || both_are(kFp8) || both_are(kPackedWeights)) return;
  bad_type("down has dtype ", name_of(down.type), " and gate_up has ", name_of(gate_up.type),
           ", but they must both be FP8, both be packed or have the same dtype");
}

// Any up value is then clamped to 0 and offset to 1, so that the usual gate serves.
Gate without_up(Gate gate) {
  if (gate.up_limit != Gate::kNoLimit || gate.up_offset != 0.0f || gate.up_cap != 0.0f) {
    bad_value(
        "activation sets up_limit, up_offset or up_cap, but experts without a gate have no "
        "up value");
  }
  gate.up_limit = 0.0f;
  gate.up_offset = 1.0f;
  return gate;
}

class Moe final : public Operation {
 public:
  explicit Moe(const gk_moe_args& args)
      : x_(reader_.required("x", args.x, kPlainFloats)),
        ids_(reader_.required("expert_ids", args.expert_ids, kIndexTypes)),
        weights_(reader_.required("expert_weights", args.expert_weights, kPlainFloats)),
        out_(reader_.required("out", args.out, kPlainFloats)),
        custom_gate_(args, reader_) {
    OperandView gate_up = read_operand(
        reader_,
        {"gate_up", "gate_up.scale", "gate_up.zero_point", "gate_up.order", "gate_up.global_scale"},
        args.gate_up, kWeightTypes);
    OperandView down = read_operand(
        reader_, {"down", "down.scale", "down.zero_point", "down.order", "down.global_scale"},
        args.down, kWeightTypes);
    const View gate_up_bias = reader_.optional("gate_up_bias", args.gate_up_bias, kPlainFloats);
    const View down_bias = reader_.optional("down_bias", args.down_bias, kPlainFloats);
    if (kPlainFloats.has(gate_up.data.type)) require_same_type(gate_up.data, x_);
    require_same_kind(down.data, gate_up.data);
    if (out_.type != expert_output_type(x_.type)) require_same_type(out_, x_);

    require_rows(x_, "[..., H]");
    const bool ungated = args.ungated != 0;
    const int64_t parts = ungated ? 1 : 2;
    const char* form = ungated ? "[E, I, H]" : "[E, 2I, H]";
    require_rank(gate_up.data, 3, form);
    const Shape& stacked = gate_up.data.shape;
    const int64_t experts = stacked.sizes[0], inner = stacked.sizes[1] / parts,
                  hidden = x_.shape.last();
    if (stacked.sizes[1] % parts != 0) {
      bad_value("gate_up has shape ", stacked.text(), ", but must be [E, 2I, H], with 2I even");
    }
    require_shape(gate_up.data, {experts, parts * inner, hidden}, form, {&x_});
    require_shape(down.data, {experts, hidden, inner}, "[E, H, I]", {&gate_up.data});
    require_shape(gate_up_bias, {experts, parts * inner}, ungated ? "[E, I]" : "[E, 2I]",
                  {&gate_up.data});
    require_shape(down_bias, {experts, hidden}, "[E, H]", {&down.data});
    require_slots(larger(hidden, parts * inner));
    require_shape(out_, x_.shape, "[..., H]", {&x_});
    down.find_block();
    if (ungated) {
      lower_ungated(gate_up, gate_up_bias, args.interleaved != 0);
    } else {
      lower_halves(gate_up, gate_up_bias, args.interleaved != 0);
    }
    require_compute_type(gate_up, x_);
    require_compute_type(down, x_);
    require_writable(out_,
                     {&x_, &gate_up.data, &gate_up.scale, &gate_up.zero_point, &gate_up.order,
                      &gate_up.global_scale, &down.data, &down.scale, &down.zero_point, &down.order,
                      &down.global_scale, &ids_, &weights_, &gate_up_bias, &down_bias});

    shared_.gate_up_packing = gate_up.packing();
    shared_.down_packing = down.packing();
    shared_.down = down.operand();
    shared_.down_bias = down_bias.row_per_batch();
    shared_.gating = ungated ? without_up(read_gate(args.activation)) : read_gate(args.activation);
    if (args.custom_gate == nullptr) return;
    if (args.activation) bad_value("both activation and custom_gate are given; pass one of them");
    shared_.custom_gate = &custom_gate_;
  }

  void solve(Call& call) const override {
    if (out_.elements == 0) return;
    const Slices slices({&x_, &ids_, &weights_, &out_}, nullptr);
    slices.for_each(call, [&](int64_t slice) {
      MoeProblem problem = shared_;
      problem.x = slices.matrix(x_, slice);
      problem.ids = slices.matrix(ids_, slice);
      problem.weights = slices.matrix(weights_, slice);
      problem.out = slices.matrix(out_, slice);
      GK_BACKEND(call, moe)(problem, call);
    });
  }

 private:
  // Each slot takes a row of up to `width` elements in the workspace.
  void require_slots(int64_t width) const {
    require_rows(ids_, "[..., top_k]");
    require_shape(ids_, x_.shape.with_last(ids_.shape.last()), "[..., top_k]", {&x_});
    require_shape(weights_, ids_.shape, "[..., top_k]", {&ids_});
    if (width > 0 && ids_.elements > kMostElements / width) {
      bad_value("expert_ids has shape ", ids_.shape.text(), " and each slot needs ", width,
                " elements of scratch; the limit is 2^48 in all");
    }
  }

  void lower_ungated(OperandView& weights, const View& bias, bool interleaved) {
    if (interleaved) bad_value("interleaved is set, but experts without a gate have no halves");
    weights.find_block();
    shared_.gate_up = weights.operand();
    shared_.gate_up_bias = bias.row_per_batch();
    shared_.ungated = true;
  }

  void lower_halves(OperandView& gate_up, const View& bias, bool interleaved) {
    const Shape& shape = gate_up.data.shape;
    const int64_t inner = shape.sizes[1] / 2;
    const bool packed = is_packed(gate_up.data.type);
    const bool quantized_apart =
        !packed && gate_up.scale.shape.rank == 4 && gate_up.scale.elements != 1;
    gate_up.find_block(quantized_apart ? Shape{shape.sizes[0], 2, inner, shape.sizes[2]} : shape);

    const auto lower = [&](int which, Operand& weights, Matrix& half_bias) {
      const Half half(which, inner, interleaved);
      Scales scales = gate_up.operand().scales;
      if (quantized_apart) {
        scales.data = gate_up.scale.at(which * gate_up.scale.stride(2));
        scales.batch_stride = gate_up.scale.stride(3);
      } else {
        scales.first_row = half.first;
        scales.row_step = half.step;
      }
      if (!packed) weights = {half.of_rows(gate_up.data), scales};
      half_bias = half.of_bias(bias);
    };
    lower(0, shared_.gate, shared_.gate_bias);
    lower(1, shared_.up, shared_.up_bias);
    if (quantized_apart) return;
    shared_.gate_up = gate_up.operand();
    shared_.gate_up_bias = bias.row_per_batch();
    shared_.interleaved = interleaved;
  }

  View x_, ids_, weights_, out_;
  CallersGate custom_gate_;
  MoeProblem shared_;  // what all slices have in common
};

}  // namespace
}  // namespace gk::api

GK_DEFINE_ENTRY_POINTS(moe, gk::api::Moe)
