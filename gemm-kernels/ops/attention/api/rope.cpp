// gk_rope, gk_append_kv, and gk_rope_append, which does both.
#include <cmath>

#include "abi/entry.h"
#include "abi/overlap.h"
#include "ops/attention/api/views.h"

namespace gk::api {
namespace {

bool is_first_columns_of(const View& part, const View& whole) {
  if (whole.shape.rank == 0) return false;
  View narrowed = whole;
  narrowed.shape = whole.shape.with_last(smaller(part.shape.last(), whole.shape.last()));
  return same_view(part, narrowed);
}

struct AppendViews {
  View k, v;
  CacheViews k_cache, v_cache;
  SequenceViews sequences;

  template <class Args>
  AppendViews(Reader& reader, const Args& args)
      : k(reader.required("k", args.k, kPlainFloats)),
        v(reader.optional("v", args.v, kPlainFloats)),
        k_cache{reader.required("k_cache", args.k_cache, kFloats),
                reader.optional("k_scale", args.k_scale, kPlainFloats)},
        v_cache{reader.optional("v_cache", args.v_cache, kFloats),
                reader.optional("v_scale", args.v_scale, kPlainFloats)},
        sequences(reader, args) {}

  bool keys_hold_values() const {
    return is_first_columns_of(v, k) && is_first_columns_of(v_cache.values, k_cache.values) &&
           same_view(v_cache.scales, k_cache.scales);
  }

  void require_apart(const View& written) const {
    require_writable(written, {&k, &v, &k_cache.scales, &v_cache.scales, &sequences.page_table,
                               &sequences.lengths, &sequences.starts});
  }

  AppendProblem checked() const {
    if (v.present() != v_cache.values.present()) {
      bad_value("only one of v and v_cache is given; give both, or for latent attention neither");
    }
    const AppendProblem problem = {tokens_of(k), tokens_of(v), k_cache.checked(),
                                   v.present() ? v_cache.checked() : Cache{},
                                   sequences.checked(k, k_cache.values)};
    require_same_slots(v_cache.values, k_cache.values);
    Shape fitting = k.shape.with_last(k_cache.values.shape.last());
    fitting.sizes[fitting.rank - 2] = k_cache.values.shape.last(1);
    require_shape(k, fitting, "[..., KV heads, size]", {&k_cache.values});
    require_shape(v, k.shape.with_last(v_cache.values.shape.last()), "[..., KV heads, size]",
                  {&k, &v_cache.values});
    require_apart(k_cache.values);
    require_apart(v_cache.values);
    require_writable(v_cache.values, {&k_cache.values});
    return problem;
  }
};

struct RotationViews {
  View cos, sin, positions;
  bool interleaved;

  template <class Args>
  RotationViews(Reader& reader, const Args& args)
      : cos(reader.required("cos", args.cos, kPlainFloats)),
        sin(reader.required("sin", args.sin, kPlainFloats)),
        positions(reader.optional("positions", args.positions, kIndexTypes)),
        interleaved(args.interleaved != 0) {}

  Rotation checked(const View& heads) const {
    constexpr const char* kForm = "[positions, rotated size / 2]";
    require_rank(cos, 2, kForm);
    require_shape(sin, cos.shape, kForm, {&cos});
    require_same_type(sin, cos);
    if (2 * cos.shape.last() > heads.shape.last()) {
      bad_value("cos has shape ", cos.shape.text(), ", but must be ", kForm, ", and the heads of ",
                heads.name, " have size ", heads.shape.last());
    }
    if (cos.shape.last(1) == 0 && heads.elements > 0) bad_value("cos has no positions");
    if (!positions.present()) return {cos.matrix(), sin.matrix(), {}, interleaved};
    if (positions.shape.rank == 1) {
      require_shape(positions, {heads.shape.last(2)}, "[tokens]", {&heads});
    } else {
      require_shape(positions, without_last(without_last(heads.shape)), "[..., tokens]", {&heads});
    }
    return {cos.matrix(), sin.matrix(), numbers_of(with_unit_axis(positions)), interleaved};
  }
};

class WritesHeads : public Operation {
 public:
  void solve(Call& call) const override {
    if (problem_.tokens().count() > 0 && problem_.heads() > 0)
      GK_BACKEND(call, rope)(problem_, call);
  }

 protected:
  RopeProblem problem_;
};

class Rope final : public WritesHeads {
 public:
  explicit Rope(const gk_rope_args& args) {
    const View x = reader_.required("x", args.x, kPlainFloats);
    const RotationViews rotation(reader_, args);
    const View out = reader_.required("out", args.out, kPlainFloats);
    if (x.shape.rank != 3)
      require_rank(x, 4, "[batch, tokens, heads, size] or [tokens, heads, size]");
    problem_.rotation = rotation.checked(x);
    if (!rotation.positions.present() && x.shape.last(2) > rotation.cos.shape.last(1)) {
      bad_value("cos has ", rotation.cos.shape.last(1), " positions, but x has ", x.shape.last(2),
                " tokens; pass longer tables, or positions");
    }
    require_shape(out, x.shape, "[..., tokens, heads, size]", {&x});
    require_writable(out, {&x, &rotation.cos, &rotation.sin, &rotation.positions});
    problem_.q = tokens_of(x);
    problem_.out = tokens_of(out);
  }
};

class AppendKv final : public WritesHeads {
 public:
  explicit AppendKv(const gk_append_kv_args& args) {
    AppendViews views(reader_, args);
    if (views.v.present() && views.keys_hold_values()) views.v = views.v_cache.values = View();
    problem_.append = views.checked();
  }
};

class RopeAppend final : public WritesHeads {
 public:
  explicit RopeAppend(const gk_rope_append_args& args) {
    const View q = reader_.required("q", args.q, kPlainFloats);
    const AppendViews append(reader_, args);
    const RotationViews rotation(reader_, args);
    const View q_weight = reader_.optional("q_weight", args.q_weight, kPlainFloats);
    const View k_weight = reader_.optional("k_weight", args.k_weight, kPlainFloats);
    const View out = reader_.required("out", args.out, kPlainFloats);
    problem_.append = append.checked();
    Shape fitting = append.k.shape;
    fitting.sizes[fitting.rank - 2] = q.shape.last(1);
    require_shape(q, fitting, "[..., heads, size]", {&append.k});
    problem_.rotation = rotation.checked(q);
    for (const View* weight : {&q_weight, &k_weight})
      require_shape(*weight, {q.shape.last()}, "[size]", {&q});
    require_shape(out, q.shape, "[..., heads, size]", {&q});
    append.require_apart(out);
    require_writable(out, {&append.k_cache.values, &append.v_cache.values});
    for (const View* written : {&out, &append.k_cache.values, &append.v_cache.values}) {
      require_writable(
          *written, {&q, &rotation.cos, &rotation.sin, &rotation.positions, &q_weight, &k_weight});
    }
    problem_.q = tokens_of(q);
    problem_.out = tokens_of(out);
    problem_.norm_weights[0] = q_weight.matrix();
    problem_.norm_weights[1] = k_weight.matrix();
    problem_.eps = read_eps("eps", args.eps);
    problem_.weight_offset = read_finite("weight_offset", args.weight_offset);
  }
};

}  // namespace
}  // namespace gk::api

GK_DEFINE_ENTRY_POINTS(rope, gk::api::Rope)
GK_DEFINE_ENTRY_POINTS(append_kv, gk::api::AppendKv)
GK_DEFINE_ENTRY_POINTS(rope_append, gk::api::RopeAppend)
