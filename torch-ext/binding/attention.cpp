// The ops of gemm_kernels/_attention/.
#include "library.h"

namespace gk::binding {
namespace {

void paged_attention(const Tensor& out, const Tensor& lse, const Tensor& q, const Tensor& k_cache,
                     const Tensor& v_cache, const Tensor& page_table, const Tensor& lengths,
                     const MaybeTensor& cu_seqlens_q, const MaybeTensor& k_scale,
                     const MaybeTensor& v_scale, const MaybeTensor& sinks,
                     std::optional<double> scale, int64_t window, double softcap) {
  const View queries("q", q);
  const float factor = scale.value_or(0);
  invoke(gk_paged_attention, gk_paged_attention_workspace_size,
         {.q = queries,
          .k_cache = View("k_cache", k_cache),
          .v_cache = View("v_cache", v_cache),
          .page_table = View("page_table", page_table),
          .lengths = View("lengths", lengths),
          .out = View("out", out),
          .lse = View("lse", lse),
          .cu_seqlens_q = View("cu_seqlens_q", cu_seqlens_q),
          .k_scale = View("k_scale", k_scale),
          .v_scale = View("v_scale", v_scale),
          .sinks = View("sinks", sinks),
          .scale = scale ? &factor : nullptr,
          .window = window,
          .softcap = static_cast<float>(softcap)},
         {}, queries);
}

void append_kv(const Tensor& k_cache, const MaybeTensor& v_cache, const Tensor& k,
               const MaybeTensor& v, const Tensor& page_table, const Tensor& lengths,
               const MaybeTensor& cu_seqlens_q, const MaybeTensor& k_scale,
               const MaybeTensor& v_scale) {
  const View keys("k", k);
  invoke(gk_append_kv, gk_append_kv_workspace_size,
         {.k = keys,
          .v = View("v", v),
          .k_cache = View("k_cache", k_cache),
          .v_cache = View("v_cache", v_cache),
          .page_table = View("page_table", page_table),
          .lengths = View("lengths", lengths),
          .cu_seqlens_q = View("cu_seqlens_q", cu_seqlens_q),
          .k_scale = View("k_scale", k_scale),
          .v_scale = View("v_scale", v_scale)},
         {}, keys);
}

void rope(const Tensor& out, const Tensor& x, const Tensor& cos, const Tensor& sin,
          const MaybeTensor& positions, bool interleaved) {
  const View heads("x", x);
  invoke(gk_rope, gk_rope_workspace_size,
         {.x = heads,
          .cos = View("cos", cos),
          .sin = View("sin", sin),
          .out = View("out", out),
          .positions = View("positions", positions),
          .interleaved = interleaved},
         {}, heads);
}

void rope_append(const Tensor& out, const Tensor& k_cache, const MaybeTensor& v_cache,
                 const Tensor& q, const Tensor& k, const MaybeTensor& v, const Tensor& page_table,
                 const Tensor& lengths, const MaybeTensor& cu_seqlens_q, const MaybeTensor& k_scale,
                 const MaybeTensor& v_scale, const Tensor& cos, const Tensor& sin,
                 const MaybeTensor& positions, bool interleaved, const MaybeTensor& q_weight,
                 const MaybeTensor& k_weight, double eps, double weight_offset) {
  const View queries("q", q);
  const float narrow_eps = eps;
  invoke(gk_rope_append, gk_rope_append_workspace_size,
         {.q = queries,
          .k = View("k", k),
          .v = View("v", v),
          .cos = View("cos", cos),
          .sin = View("sin", sin),
          .k_cache = View("k_cache", k_cache),
          .v_cache = View("v_cache", v_cache),
          .page_table = View("page_table", page_table),
          .lengths = View("lengths", lengths),
          .out = View("out", out),
          .positions = View("positions", positions),
          .cu_seqlens_q = View("cu_seqlens_q", cu_seqlens_q),
          .k_scale = View("k_scale", k_scale),
          .v_scale = View("v_scale", v_scale),
          .q_weight = View("q_weight", q_weight),
          .k_weight = View("k_weight", k_weight),
          .eps = &narrow_eps,
          .weight_offset = static_cast<float>(weight_offset),
          .interleaved = interleaved},
         {}, queries);
}

void merge_attention(const Tensor& out, const Tensor& lse, const Tensor& outputs,
                     const Tensor& lses) {
  const View parts("outputs", outputs);
  invoke(gk_merge_attention, gk_merge_attention_workspace_size,
         {.outputs = parts,
          .lses = View("lses", lses),
          .out = View("out", out),
          .lse = View("lse", lse)},
         {}, parts);
}

}  // namespace

// clang-format off
#define PAGES "Tensor page_table, Tensor lengths, Tensor? cu_seqlens_q, Tensor? k_scale, Tensor? v_scale"
#define ANGLES "Tensor cos, Tensor sin, Tensor? positions, bool interleaved"

GK_SCHEMAS(ops) {
  ops.def("paged_attention_out(Tensor(a!) out, Tensor(b!) lse, Tensor q, Tensor k_cache, "
          "Tensor v_cache, " PAGES ", Tensor? sinks, float? scale, int window, float softcap) -> ()");
  ops.def("append_kv_out(Tensor(a!) k_cache, Tensor(b!)? v_cache, Tensor k, Tensor? v, " PAGES ") -> ()");
  ops.def("rope_out(Tensor(a!) out, Tensor x, " ANGLES ") -> ()");
  ops.def("rope_append_out(Tensor(a!) out, Tensor(b!) k_cache, Tensor(c!)? v_cache, Tensor q, Tensor k, "
          "Tensor? v, " PAGES ", " ANGLES ", Tensor? q_weight, Tensor? k_weight, float eps, "
          "float weight_offset) -> ()");
  ops.def("merge_attention_out(Tensor(a!) out, Tensor(b!) lse, Tensor outputs, Tensor lses) -> ()");
}
// clang-format on

GK_KERNELS(ops) {
  ops.impl("paged_attention_out", TORCH_BOX(&paged_attention));
  ops.impl("append_kv_out", TORCH_BOX(&append_kv));
  ops.impl("rope_out", TORCH_BOX(&rope));
  ops.impl("rope_append_out", TORCH_BOX(&rope_append));
  ops.impl("merge_attention_out", TORCH_BOX(&merge_attention));
}

}  // namespace gk::binding
