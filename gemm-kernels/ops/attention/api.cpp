// gk_paged_attention, gk_append_kv and gk_merge_attention.
#include <algorithm>
#include <cmath>

#include "abi/entry.h"
#include "abi/overlap.h"
#include "ops/attention/problem.h"

namespace gk::api {
namespace {

constexpr const char* kCacheForm = "[pages, page size, KV heads, size]";

Shape without_last(Shape shape) {
  --shape.rank;
  return shape;
}

View without_first(View view) {
  --view.shape.rank;
  std::copy_n(view.shape.sizes + 1, view.shape.rank, view.shape.sizes);
  std::copy_n(view.strides + 1, view.shape.rank, view.strides);
  return view;
}

Tokens tokens_of(const View& view) { return {view.matrix(), view.shape.last(3), view.stride(3)}; }

// For one number in each head.
Tokens numbers_of(View view) {
  if (!view.present()) return {};
  view.strides[view.shape.rank] = 0;
  view.shape.sizes[view.shape.rank++] = 1;
  return tokens_of(view);
}

struct CacheViews {
  View values, scales;

  Cache checked() const {
    require_rank(values, 4, kCacheForm);
    return {tokens_of(values),
            one_or_each(scales, {values.shape.last(1)}, "one number, or [KV heads]", values)};
  }
};

struct SequenceViews {
  View page_table, lengths, starts;

  template <class Args>
  SequenceViews(Reader& reader, const Args& args)
      : page_table(reader.required("page_table", args.page_table, kIndexTypes)),
        lengths(reader.required("lengths", args.lengths, kIndexTypes)),
        starts(reader.optional("cu_seqlens_q", args.cu_seqlens_q, kIndexTypes)) {}

  Sequences checked(const View& tokens, const View& cache) const {
    if (starts.present()) {
      require_rank(tokens, 3, "[all tokens, heads, size] beside cu_seqlens_q");
    } else {
      require_rank(tokens, 4, "[batch, tokens, heads, size], or come with cu_seqlens_q");
    }
    require_rank(page_table, 2, "[batch, most pages]");
    const int64_t batch = page_table.shape.last(1), page_size = cache.shape.last(2);
    if (!starts.present()) {
      require_shape(page_table, {tokens.shape.last(3), page_table.shape.last()},
                    "[batch, most pages]", {&tokens});
    }
    require_shape(lengths, {batch}, "[batch]", {&page_table});
    require_shape(starts, {batch + 1}, "[batch + 1]", {&page_table});
    if (page_table.shape.last() > kMostElements / larger<int64_t>(page_size, 1)) {
      bad_value("page_table has shape ", page_table.shape.text(), ", which with pages of ",
                page_size, " is above the limit of 2^48 keys");
    }
    return {page_table.matrix(),  lengths.matrix(),    starts.matrix(),
            tokens.shape.last(2), cache.shape.last(3), page_size};
  }
};

void require_same_slots(const View& v_cache, const View& k_cache) {
  require_shape(v_cache, k_cache.shape.with_last(v_cache.shape.last()), kCacheForm, {&k_cache});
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
    const int64_t heads = q.shape.last(1), kv_heads = k.values.shape.last(1);
    if (heads > 0 && (kv_heads == 0 || heads % kv_heads != 0)) {
      bad_value("q has ", heads, " heads, but must have a multiple of k_cache's ", kv_heads);
    }
    require_shape(sinks, {heads}, "[heads]", {&q});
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
    problem_.scale = args.scale ? *args.scale : 1.0 / std::sqrt(larger<double>(size, 1));
    problem_.softcap = args.softcap;
    problem_.window = args.window;
    if (!std::isfinite(problem_.scale))
      bad_value("scale is ", problem_.scale, ", but must be finite");
    if (!std::isfinite(args.softcap) || args.softcap < 0) {
      bad_value("softcap is ", args.softcap, ", but must be finite and positive, or 0 for none");
    }
    if (args.window < 0)
      bad_value("window is ", args.window, ", but must be positive, or 0 for all");
  }

  PagedAttentionProblem problem_;
};

bool is_first_columns_of(const View& part, const View& whole) {
  View narrowed = whole;
  narrowed.shape = whole.shape.with_last(smaller(part.shape.last(), whole.shape.last()));
  return same_view(part, narrowed);
}

class AppendKv final : public Operation {
 public:
  explicit AppendKv(const gk_append_kv_args& args) {
    const View k = reader_.required("k", args.k, kPlainFloats);
    View v = reader_.optional("v", args.v, kPlainFloats);
    const CacheViews k_cache{reader_.required("k_cache", args.k_cache, kFloats),
                             reader_.optional("k_scale", args.k_scale, kPlainFloats)};
    CacheViews v_cache{reader_.optional("v_cache", args.v_cache, kFloats),
                       reader_.optional("v_scale", args.v_scale, kPlainFloats)};
    const SequenceViews sequences(reader_, args);
    if (v.present() != v_cache.values.present()) {
      bad_value("only one of v and v_cache is given; give both, or for latent attention neither");
    }
    problem_.k_cache = k_cache.checked();
    if (v.present()) problem_.v_cache = v_cache.checked();
    problem_.sequences = sequences.checked(k, k_cache.values);
    require_same_slots(v_cache.values, k_cache.values);
    Shape fitting = k.shape.with_last(k_cache.values.shape.last());
    fitting.sizes[fitting.rank - 2] = k_cache.values.shape.last(1);
    require_shape(k, fitting, "[..., KV heads, size]", {&k_cache.values});
    require_shape(v, k.shape.with_last(v_cache.values.shape.last()), "[..., KV heads, size]",
                  {&k, &v_cache.values});

    const bool keys_hold_values = is_first_columns_of(v, k) &&
                                  is_first_columns_of(v_cache.values, k_cache.values) &&
                                  same_view(v_cache.scales, k_cache.scales);
    if (keys_hold_values) v = v_cache.values = View();
    for (const View& cache : {k_cache.values, v_cache.values}) {
      require_writable(cache, {&k, &v, &k_cache.scales, &v_cache.scales, &sequences.page_table,
                               &sequences.lengths, &sequences.starts});
    }
    require_writable(v_cache.values, {&k_cache.values});
    problem_.k = tokens_of(k);
    problem_.v = tokens_of(v);
  }

  void solve(Call& call) const override {
    if (problem_.k.count() == 0 || problem_.k.heads() == 0) return;
    GK_BACKEND(call, append_kv)(problem_, call);
  }

 private:
  AppendProblem problem_;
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
GK_DEFINE_ENTRY_POINTS(append_kv, gk::api::AppendKv)
GK_DEFINE_ENTRY_POINTS(merge_attention, gk::api::MergeAttention)
