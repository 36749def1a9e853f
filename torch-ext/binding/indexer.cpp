// The ops of gemm_kernels/_indexer/. Their `columns` only sizes a new result.
#include "library.h"

namespace gk::binding {
namespace {

enum Switch { kFillUnused, kFromStart };

void indexer_logits(const Tensor& out, const Tensor& q, const Tensor& keys, const Tensor& key_scale,
                    const Tensor& weights, const Tensor& starts, const Tensor& ends, int64_t flags,
                    int64_t /*columns*/) {
  const View queries("q", q);
  const Mode mode{flags};
  invoke(gk_indexer_logits, gk_indexer_logits_workspace_size,
         {.q = queries,
          .keys = View("keys", keys),
          .key_scale = View("key_scale", key_scale),
          .weights = View("weights", weights),
          .starts = View("starts", starts),
          .ends = View("ends", ends),
          .out = View("out", out),
          .fill_unused = mode.has(kFillUnused),
          .from_start = mode.has(kFromStart)},
         mode, queries);
}

void paged_indexer_logits(const Tensor& out, const Tensor& q, const Tensor& cache,
                          const Tensor& weights, const Tensor& lengths, const Tensor& page_table,
                          int64_t flags, int64_t /*columns*/) {
  const View queries("q", q);
  const Mode mode{flags};
  invoke(gk_paged_indexer_logits, gk_paged_indexer_logits_workspace_size,
         {.q = queries,
          .cache = View("cache", cache),
          .weights = View("weights", weights),
          .lengths = View("lengths", lengths),
          .page_table = View("page_table", page_table),
          .out = View("out", out),
          .fill_unused = mode.has(kFillUnused)},
         mode, queries);
}

}  // namespace

// clang-format off
GK_SCHEMAS(ops) {
  ops.def("indexer_logits_out(Tensor(a!) out, Tensor q, Tensor keys, Tensor key_scale, "
          "Tensor weights, Tensor starts, Tensor ends, int flags, SymInt columns) -> ()");
  ops.def("paged_indexer_logits_out(Tensor(a!) out, Tensor q, Tensor cache, Tensor weights, "
          "Tensor lengths, Tensor page_table, int flags, SymInt columns) -> ()");
}
// clang-format on

GK_KERNELS(ops) {
  ops.impl("indexer_logits_out", TORCH_BOX(&indexer_logits));
  ops.impl("paged_indexer_logits_out", TORCH_BOX(&paged_indexer_logits));
}

}  // namespace gk::binding
