// gk_state_scan, its backward pass, and gk_state_update.
#include <numeric>

#include "ops/mamba/api/tensors.h"

namespace gk::api {
namespace {

using mamba::Array;

mamba::StepRule read_rule(int32_t softplus, const float* limit) {
  if (limit == nullptr) return {softplus != 0, -Gate::kNoLimit, Gate::kNoLimit};
  if (!(limit[0] <= limit[1])) {
    bad_value("dt_limit is (", limit[0], ", ", limit[1], "), but must be (least, most)");
  }
  return {softplus != 0, limit[0], limit[1]};
}

int64_t members_of_group(const View& view, int64_t groups, int64_t total, const char* members) {
  if (groups > 0 && total % groups == 0) return total / groups;
  bad_value(view.name, " has ", groups, " groups, but their number must divide the ", total, " ",
            members);
}

// Checks either form's shapes, and brings a tensor of each kind to the axes of ScanInputs.
class ScanViews {
 public:
  const bool is_chunked;
  const View &x, &dt, &A, &B, &C, &D, &z, &dt_bias, &initial, &seq_idx;
  mamba::ScanInputs in = {};

  ScanViews(Tensors& tensors, const gk_state_scan_inputs& args)
      : is_chunked(args.form == GK_CHUNK_SCAN),
        x(tensors.required(is_chunked ? "x" : "u", args.x)),
        dt(tensors.required(is_chunked ? "dt" : "delta", args.dt)),
        A(tensors.required("A", args.A)),
        B(tensors.required("B", args.B)),
        C(tensors.required("C", args.C)),
        D(tensors.optional("D", args.D)),
        z(tensors.optional("z", args.z)),
        dt_bias(tensors.optional(is_chunked ? "dt_bias" : "delta_bias", args.dt_bias)),
        initial(tensors.optional("initial_states", args.initial_states)),
        seq_idx(tensors.optional("seq_idx", args.seq_idx, kIndexTypes)) {
    if (!is_chunked && args.form != GK_SELECTIVE_SCAN) {
      bad_value("form is ", args.form, ", but must be GK_SELECTIVE_SCAN or GK_CHUNK_SCAN");
    }
    is_chunked ? read_chunked_sizes() : read_selective_sizes();
    require_shape(z, x.shape, "the input's shape", {&x});
    require_shape(seq_idx, {in.batch, in.tokens}, "[B, T]", {&x});
    in.decays_by_head = is_chunked;
    in.rule = read_rule(args.dt_softplus, args.dt_limit);
    in.x = by_token(x), in.dt = by_token(dt), in.z = by_token(z);
    in.D = by_channel(D), in.dt_bias = by_channel(dt_bias);
    in.B = by_group(B), in.C = by_group(C);
    in.A = rates(A), in.initial = states(initial, in.batch);
    in.seq_idx = array_of(seq_idx);
  }

  Array by_token(const View& view) const {
    return is_chunked ? array_of(view) : split(array_of(view, {0, 2, kNoAxis, 1}), 2, in.channels);
  }

  Array by_channel(const View& view) const {
    if (is_chunked) return array_of(view, {kNoAxis, kNoAxis, 0, 1});
    return split(array_of(view, {kNoAxis, kNoAxis, kNoAxis, 0}), 2, in.channels);
  }

  Array by_group(const View& view) const {
    if (is_chunked) return array_of(view);
    if (view.shape.rank == 2) return array_of(view, {kNoAxis, kNoAxis, 0, 1});
    return view.shape.rank == 3 ? array_of(view, {0, 2, kNoAxis, 1}) : array_of(view, {0, 3, 1, 2});
  }

  Array rates(const View& view) const {
    if (is_chunked) return array_of(view, {kNoAxis, 0, kNoAxis, kNoAxis});
    return split(array_of(view, {kNoAxis, kNoAxis, 0, 1}), 1, in.channels);
  }

  Array states(const View& view, int64_t count) const {
    if (is_chunked) {
      require_shape(view, {count, in.heads, in.channels, in.size}, "[B, H, P, N]", {&x, &B});
      return array_of(view);
    }
    require_shape(view, {count, x.shape.last(1), in.size}, "[B, dim, N]", {&x, &A});
    return split(array_of(view, {0, kNoAxis, 1, 2}), 1, in.channels);
  }

 private:
  void read_chunked_sizes() {
    require_rank(x, 4, "[B, T, H, P]");
    require_rank(B, 4, "[B, T, G, N]");
    in.batch = x.shape.last(3), in.tokens = x.shape.last(2);
    in.heads = x.shape.last(1), in.channels = x.shape.last(), in.size = B.shape.last();
    const int64_t groups = B.shape.last(1);
    require_shape(dt, {in.batch, in.tokens, in.heads}, "[B, T, H]", {&x});
    require_shape(A, {in.heads}, "[H]", {&x});
    require_shape(B, {in.batch, in.tokens, groups, in.size}, "[B, T, G, N]", {&x});
    require_shape(C, B.shape, "[B, T, G, N]", {&B});
    if (D.shape != A.shape) require_shape(D, {in.heads, in.channels}, "[H], or [H, P]", {&x});
    require_shape(dt_bias, {in.heads}, "[H]", {&x});
    in.b_groups = in.c_groups = groups;
    in.heads_per_b = in.heads_per_c = members_of_group(B, groups, in.heads, "heads");
  }

  void read_selective_sizes() {
    require_rank(x, 3, "[B, dim, T]");
    require_rank(A, 2, "[dim, N]");
    const int64_t dim = x.shape.last(1);
    in.batch = x.shape.last(2), in.tokens = x.shape.last(), in.size = A.shape.last();
    require_shape(dt, x.shape, "[B, dim, T]", {&x});
    require_shape(A, {dim, in.size}, "[dim, N]", {&x});
    require_shape(D, {dim}, "[dim]", {&x});
    require_shape(dt_bias, {dim}, "[dim]", {&x});
    const int64_t sharing_b = channels_sharing(B), sharing_c = channels_sharing(C);
    in.channels = larger<int64_t>(std::gcd(sharing_b, sharing_c), 1);
    in.heads = dim / in.channels;
    const auto groups = [&](const View& view) {
      return view.shape.rank == 2 ? dim : view.shape.rank == 3 ? 1 : view.shape.last(2);
    };
    in.b_groups = groups(B), in.c_groups = groups(C);
    in.heads_per_b = sharing_b / in.channels, in.heads_per_c = sharing_c / in.channels;
  }

  int64_t channels_sharing(const View& view) const {
    if (view.shape.rank == 2) {
      require_shape(view, A.shape, "[dim, N]", {&A});
      return 1;
    }
    if (view.shape.rank != 4) {
      require_shape(view, {in.batch, in.size, in.tokens}, "[B, N, T]", {&x, &A});
      return x.shape.last(1);
    }
    const int64_t groups = view.shape.last(2);
    require_shape(view, {in.batch, groups, in.size, in.tokens}, "[B, G, N, T]", {&x, &A});
    return members_of_group(view, groups, x.shape.last(1), "channels");
  }
};

class Scan final : public Operation {
 public:
  explicit Scan(const gk_state_scan_args& args) {
    Tensors tensors(reader_);
    const ScanViews views(tensors, read_struct("inputs", args.inputs));
    const mamba::ScanInputs& in = views.in;
    const View& bounds = tensors.optional("cu_seqlens", args.cu_seqlens, kIndexTypes);
    const View& out = tensors.result_like(views.x, "out", args.out);
    const View& final = tensors.written(tensors.optional("final_states", args.final_states));
    const View& ends = tensors.written(tensors.optional("varlen_states", args.varlen_states));
    rows_ = {in, views.by_token(out), views.states(final, in.batch), {}, in.batch};
    if (bounds.present() != ends.present()) {
      bad_value("only one of cu_seqlens and varlen_states is given; give both or neither");
    }
    if (!bounds.present()) return;
    if (bounds.shape.rank != 1 || bounds.elements == 0) {
      bad_value("cu_seqlens has shape ", bounds.shape.text(), ", but must be [sequences + 1]");
    }
    if (in.batch != 1) {
      bad_value("cu_seqlens is given, so the batch must have one row, but it has ", in.batch);
    }
    const int64_t count = bounds.elements - 1;
    ranges_ = {in, {}, views.states(ends, count), array_of(bounds), count};
    ranges_.in.seq_idx = {};
  }

  void solve(Call& call) const override {
    GK_BACKEND(call, scan)(rows_, call);
    if (ranges_.final.present()) GK_BACKEND(call, scan)(ranges_, call);
  }

 private:
  mamba::Scan rows_, ranges_;
};

class ScanBackward final : public Operation {
 public:
  explicit ScanBackward(const gk_state_scan_backward_args& args) {
    Tensors tensors(reader_);
    const ScanViews v(tensors, read_struct("inputs", args.inputs));
    problem_ = {v.in,
                v.by_token(tensors.like(v.x, "d_out", args.d_out)),
                v.states(tensors.optional("d_final_states", args.d_final_states), v.in.batch),
                v.by_token(tensors.result_like(v.x, "d_x", args.d_x)),
                v.by_token(tensors.result_like(v.dt, "d_dt", args.d_dt)),
                v.rates(tensors.result_like(v.A, "d_A", args.d_A)),
                v.by_group(tensors.result_like(v.B, "d_B", args.d_B)),
                v.by_group(tensors.result_like(v.C, "d_C", args.d_C)),
                v.by_channel(tensors.result_like(v.D, "d_D", args.d_D)),
                v.by_token(tensors.result_like(v.z, "d_z", args.d_z)),
                v.by_channel(tensors.result_like(v.dt_bias, "d_dt_bias", args.d_dt_bias)),
                v.states(tensors.result_like(v.initial, "d_initial_states", args.d_initial_states),
                         v.in.batch)};
  }

  void solve(Call& call) const override { GK_BACKEND(call, scan_backward)(problem_, call); }

 private:
  mamba::ScanBackward problem_;
};

class StateUpdate final : public Operation {
 public:
  explicit StateUpdate(const gk_state_update_args& args) {
    Tensors tensors(reader_);
    const View& x = tensors.required("x", args.x);
    const View& dt = tensors.required("dt", args.dt);
    const View& A = tensors.required("A", args.A);
    const View& B = tensors.required("B", args.B);
    const View& C = tensors.required("C", args.C);
    const View& D = tensors.optional("D", args.D);
    const View& z = tensors.optional("z", args.z);
    const View& dt_bias = tensors.optional("dt_bias", args.dt_bias);
    const View& indices =
        tensors.optional("state_batch_indices", args.state_batch_indices, kIndexTypes);
    const View& state = tensors.written(tensors.required("state", args.state));
    require_unused(args.reserved);
    const bool has_heads = state.shape.rank != 3;
    if (has_heads) require_rank(state, 4, "[slots, dim, N] or [slots, H, P, N]");
    const char* form = has_heads ? "[B, H, P]" : "[B, dim]";
    require_rank(x, state.shape.rank - 1, form);

    mamba::ScanInputs& in = problem_.in;
    in.batch = x.shape.sizes[0], in.tokens = 1, in.heads = has_heads ? state.shape.last(2) : 1;
    in.channels = state.shape.last(1), in.size = state.shape.last();
    const auto shape = [&](int64_t first, int64_t second, int64_t third, bool heads_first) {
      return has_heads ? Shape{first, second, third} : Shape{heads_first ? second : first, third};
    };
    require_shape(x, shape(in.batch, in.heads, in.channels, false), form, {&state});
    for (const View* view : {&dt, &z}) require_shape(*view, x.shape, form, {&x});
    require_shape(A, shape(in.heads, in.channels, in.size, true),
                  has_heads ? "[H, P, N]" : "[dim, N]", {&state});
    for (const View* view : {&D, &dt_bias}) {
      require_shape(*view, has_heads ? Shape{in.heads, in.channels} : Shape{in.channels},
                    has_heads ? "[H, P]" : "[dim]", {&state});
    }
    const bool has_groups = B.shape.rank == 3;
    const int64_t groups = has_groups ? B.shape.last(1) : 1;
    require_shape(B, has_groups ? Shape{in.batch, groups, in.size} : Shape{in.batch, in.size},
                  has_groups ? "[B, G, N]" : "[B, N]", {&x, &state});
    require_shape(C, B.shape, "B's shape", {&B});
    in.b_groups = in.c_groups = groups;
    in.heads_per_b = in.heads_per_c = members_of_group(B, groups, in.heads, "heads");
    in.decays_by_head = false;
    in.rule = read_rule(args.dt_softplus, args.dt_limit);

    // The head's axis comes after `before` others.
    const auto head = [&](int before) { return has_heads ? before : kNoAxis; };
    const std::array by_token{0, kNoAxis, head(1), 1 + has_heads};
    const std::array by_channel{kNoAxis, kNoAxis, head(0), int{has_heads}};
    const std::array by_group{0, kNoAxis, has_groups ? 1 : kNoAxis, 1 + has_groups};
    in.x = array_of(x, by_token), in.dt = array_of(dt, by_token), in.z = array_of(z, by_token);
    in.D = array_of(D, by_channel), in.dt_bias = array_of(dt_bias, by_channel);
    in.B = array_of(B, by_group), in.C = array_of(C, by_group);
    in.A = array_of(A, {kNoAxis, head(0), int{has_heads}, 1 + has_heads});
    in.initial = array_of(state, {0, head(1), 1 + has_heads, 2 + has_heads});
    problem_.slots = read_slots(state, indices, x);
    problem_.out = array_of(tensors.result_like(x, "out", args.out), by_token);
  }

  void solve(Call& call) const override { GK_BACKEND(call, state_update)(problem_, call); }

 private:
  mamba::StateUpdate problem_;
};

}  // namespace
}  // namespace gk::api

GK_DEFINE_ENTRY_POINTS(state_scan, gk::api::Scan)
GK_DEFINE_ENTRY_POINTS(state_scan_backward, gk::api::ScanBackward)
GK_DEFINE_ENTRY_POINTS(state_update, gk::api::StateUpdate)
