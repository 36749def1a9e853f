// gk_indexer_logits and gk_paged_indexer_logits.
#include "abi/entry.h"
#include "abi/overlap.h"
#include "ops/indexer/problem.h"

namespace gk::api {
namespace {

constexpr int64_t kScaleBytes = sizeof(float);

// What both forms share.
class Indexer : public Operation {
 public:
  void solve(Call& call) const override {
    if (out_.elements > 0) GK_BACKEND(call, indexer_logits)(problem_, call);
  }

 protected:
  template <class Args>
  explicit Indexer(const Args& args)
      : q_(reader_.required("q", args.q, DType::e4m3)),
        weights_(reader_.required("weights", args.weights, kPlainFloats)),
        out_(reader_.required("out", args.out, kPlainFloats)) {
    require_rank(q_, 3, "[T, H, D]");
    require_shape(weights_, {tokens(), q_.shape.last(1)}, "[T, H]", {&q_});
    require_shape(out_, {tokens(), out_.shape.last()}, "[T, any]", {&q_});
    problem_.q = q_.matrix();
    problem_.weights = weights_.matrix();
    problem_.out = out_.matrix();
    problem_.fill_unused = args.fill_unused != 0;
  }
  ~Indexer() = default;

  int64_t tokens() const { return q_.shape.last(2); }

  const View q_, weights_, out_;
  IndexerProblem problem_;
};

class IndexerLogits final : public Indexer {
 public:
  explicit IndexerLogits(const gk_indexer_logits_args& args) : Indexer(args) {
    const View keys = reader_.required("keys", args.keys, DType::e4m3);
    const View scale = reader_.required("key_scale", args.key_scale, DType::f32);
    const View starts = reader_.required("starts", args.starts, kIndexTypes);
    const View ends = reader_.required("ends", args.ends, kIndexTypes);
    require_rank(keys, 2, "[N, D]");
    const int64_t count = keys.shape.last(1);
    require_shape(keys, {count, q_.shape.last()}, "[N, D]", {&q_});
    require_shape(scale, scale.shape.rank == 2 ? Shape{count, 1} : Shape{count}, "[N] or [N, 1]",
                  {&keys});
    require_shape(starts, {tokens()}, "[T]", {&q_});
    require_shape(ends, {tokens()}, "[T]", {&q_});
    require_writable(out_, {&q_, &keys, &scale, &weights_, &starts, &ends});

    problem_.keys = keys.matrix();
    problem_.scales = {static_cast<const char*>(scale.at(0)), 0, scale.strides[0] * kScaleBytes};
    problem_.starts = starts.matrix();
    problem_.ends = ends.matrix();
    problem_.queries = tokens();
    problem_.capacity = count;
    problem_.from_start = args.from_start != 0;
  }
};

void require_whole_pages(const View& cache) {
  const int64_t slots = cache.shape.last(2), bytes = cache.shape.last();
  if (cache.elements == 0 || (cache.stride(0) == 1 && (slots == 1 || cache.stride(2) == bytes)))
    return;
  bad_value(cache.name, " has gaps within its pages or is transposed, but each page must be ",
            slots * bytes, " contiguous bytes");
}

class PagedIndexerLogits final : public Indexer {
 public:
  explicit PagedIndexerLogits(const gk_paged_indexer_logits_args& args) : Indexer(args) {
    const View cache = reader_.required("cache", args.cache, DType::u8);
    const View lengths = reader_.required("lengths", args.lengths, kIndexTypes);
    const View table = reader_.required("page_table", args.page_table, kIndexTypes);
    require_unused(args.reserved);
    require_rank(cache, 4, "[P, S, 1, D + 4]");
    const int64_t pages = cache.shape.last(3), slots = cache.shape.last(2), size = q_.shape.last();
    require_shape(cache, {pages, slots, 1, size + kScaleBytes}, "[P, S, 1, D + 4]", {&q_});
    require_whole_pages(cache);
    require_rank(table, 2, "[B, any]");
    const int64_t sequences = table.shape.last(1), queries = sequences ? tokens() / sequences : 0;
    if (sequences * queries != tokens()) {
      bad_value(table.name, " has ", sequences, " sequences, but those must share the ", tokens(),
                " queries of q equally");
    }
    const bool is_for_sequences = lengths.shape.rank != 2;
    const Shape each = {sequences, sequences ? queries : lengths.shape.last()};
    require_shape(lengths, is_for_sequences ? Shape{sequences} : each, "[B] or [B, n]",
                  {&q_, &table});
    require_writable(out_, {&q_, &cache, &weights_, &lengths, &table});

    const int64_t page_stride = cache.stride(3);
    problem_.keys = {cache.at(0), DType::e4m3, pages, slots, size, page_stride, size, 1};
    problem_.scales = {static_cast<const char*>(cache.at(slots * size)), page_stride, kScaleBytes};
    problem_.ends = lengths.matrix();
    problem_.ends.row_stride = lengths.strides[0];
    if (is_for_sequences) problem_.ends.col_stride = 0;
    problem_.ends_are_the_last_querys = is_for_sequences;
    problem_.page_table = table.matrix();
    problem_.sequences = sequences;
    problem_.queries = queries;
    // No key beyond the columns of `out` is scored, which also keeps this product in range.
    const int64_t entries = ceil_div(out_.shape.last(), larger<int64_t>(slots, 1));
    problem_.capacity = smaller(table.shape.last(), entries) * slots;
  }
};

}  // namespace
}  // namespace gk::api

GK_DEFINE_ENTRY_POINTS(indexer_logits, gk::api::IndexerLogits)
GK_DEFINE_ENTRY_POINTS(paged_indexer_logits, gk::api::PagedIndexerLogits)
