// The arguments that this family's entry points share.
#pragma once

#include "abi/message.h"
#include "abi/view.h"
#include "ops/attention/problem.h"

namespace gk::api {

inline constexpr const char* kCacheForm = "[pages, page size, KV heads, size]";

inline Shape without_last(Shape shape) {
  --shape.rank;
  return shape;
}

inline Tokens tokens_of(const View& view) {
  return view.present() ? Tokens{view.matrix(), view.shape.last(3), view.stride(3)} : Tokens{};
}

inline View with_unit_axis(View view) {
  view.strides[view.shape.rank] = 0;
  view.shape.sizes[view.shape.rank++] = 1;
  return view;
}

// For one number in each head.
inline Tokens numbers_of(const View& view) {
  return view.present() ? tokens_of(with_unit_axis(view)) : Tokens{};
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

inline void require_same_slots(const View& v_cache, const View& k_cache) {
  require_shape(v_cache, k_cache.shape.with_last(v_cache.shape.last()), kCacheForm, {&k_cache});
}

inline void require_groups(const View& q, const View& k) {
  const int64_t heads = q.shape.last(1), kv_heads = k.shape.last(1);
  if (heads > 0 && (kv_heads == 0 || heads % kv_heads != 0)) {
    bad_value("q has ", heads, " heads, but must have a multiple of ", k.name, "'s ", kv_heads);
  }
}

inline float read_scale(const float* scale, int64_t size) {
  return scale ? read_finite("scale", *scale) : 1.0 / std::sqrt(larger<double>(size, 1));
}

inline float read_softcap(float softcap) {
  if (!std::isfinite(softcap) || softcap < 0) {
    bad_value("softcap is ", softcap, ", but must be finite and positive, or 0 for none");
  }
  return softcap;
}

inline int64_t read_window(const char* name, int64_t keys) {
  if (keys < 0) bad_value(name, " is ", keys, ", but must be positive, or 0 for all");
  return keys;
}

}  // namespace gk::api
