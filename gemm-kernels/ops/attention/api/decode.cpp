// gk_paged_attention and gk_merge_attention.
#include <algorithm>

#include "abi/entry.h"
#include "abi/overlap.h"
#include "ops/attention/api/views.h"

namespace gk::api {
namespace {

View without_first(View view) {
  --view.shape.rank;
  std::copy_n(view.shape.sizes + 1, view.shape.rank, view.shape.sizes);
  std::copy_n(view.strides + 1, view.shape.rank, view.strides);
  return view;
}

class PagedAttention final : public Operation {
 public:
  explicit PagedAttention(const gk_paged_attention_args& args) {
    const View q = reader_.required("q", args.q, kPlainFloats);
    const CacheViews k{reader_.required("k_cache", args.k_cache, kFloats),
                       reader_.optional("k_scale", args.k_scale, kPlainFloats)};
    const CacheViews v{reader_.required("v_cache", args.v_cache, kFloats),
                       reader_.optional("v_scale", args.v_scale, kPlainFloats)};
    const SequenceViews sequences(reader_, args);
    const View sinks = reader_.optional("sinks", args.sinks, kPlainFloats);
    const View out = reader_.required("out", args.out, kPlainFloats);
    const View lse = reader_.optional("lse", args.lse, DType::f32);
    require_unused(args.reserved);

    problem_.k = k.checked();
    problem_.v = v.checked();
    problem_.sequences = sequences.checked(q, k.values);
    require_same_slots(v.values, k.values);
    require_shape(q, q.shape.with_last(k.values.shape.last()), "[..., heads, size]", {&k.values});
    require_groups(q, k.values);
    require_shape(sinks, {q.shape.last(1)}, "[heads]", {&q});
    require_shape(out, q.shape.with_last(v.values.shape.last()), "[..., heads, value size]",
                  {&q, &v.values});
    require_shape(lse, without_last(q.shape), "[..., heads]", {&q});
    for (const View* result : {&out, &lse}) {
      require_writable(*result, {&q, &k.values, &k.scales, &v.values, &v.scales, &sinks,
                                 &sequences.page_table, &sequences.lengths, &sequences.starts});
    }
    require_writable(lse, {&out});
    read_numbers(args, q.shape.last());
    problem_.q = tokens_of(q);
    problem_.out = tokens_of(out);
    problem_.lse = numbers_of(lse);
    problem_.sinks = sinks.matrix();
  }

  void solve(Call& call) const override {
    if (problem_.q.count() == 0 || problem_.q.heads() == 0) return;
    GK_BACKEND(call, paged_attention)(problem_, call);
  }

 private:
  void read_numbers(const gk_paged_attention_args& args, int64_t size) {
    problem_.scale = read_scale(args.scale, size);
    problem_.softcap = read_softcap(args.softcap);
    problem_.window = read_window("window", args.window);
  }

  PagedAttentionProblem problem_;
};

class MergeAttention final : public Operation {
 public:
  explicit MergeAttention(const gk_merge_attention_args& args) {
    const View outputs = reader_.required("outputs", args.outputs, kPlainFloats);
    const View lses = reader_.required("lses", args.lses, DType::f32);
    const View out = reader_.required("out", args.out, kPlainFloats);
    const View lse = reader_.optional("lse", args.lse, DType::f32);
    if (outputs.shape.rank < 2 || outputs.shape.rank > 5) {
      bad_value("outputs has shape ", outputs.shape.text(),
                ", but must be [parts, ..., size], with at most five axes");
    }
    const View part = without_first(outputs);
    require_shape(lses, without_last(outputs.shape), "[parts, ...]", {&outputs});
    require_shape(out, part.shape, "[..., size]", {&outputs});
    require_shape(lse, without_last(part.shape), "[...]", {&outputs});
    require_writable(out, {&outputs, &lses});
    require_writable(lse, {&outputs, &lses, &out});
    problem_ = {outputs.shape.sizes[0], tokens_of(part), numbers_of(without_first(lses)),
                outputs.strides[0],     lses.strides[0], tokens_of(out),
                numbers_of(lse)};
  }

  void solve(Call& call) const override {
    if (problem_.out.count() == 0 || problem_.out.heads() == 0) return;
    GK_BACKEND(call, merge_attention)(problem_, call);
  }

 private:
  MergeProblem problem_;
};

}  // namespace
}  // namespace gk::api

GK_DEFINE_ENTRY_POINTS(paged_attention, gk::api::PagedAttention)
GK_DEFINE_ENTRY_POINTS(merge_attention, gk::api::MergeAttention)
