// The ops of gemm_kernels/_sampling/.
#include "library.h"

namespace gk::binding {
namespace {

void sample(const Tensor& ids, const Tensor& logits, const Tensor& random, double temperature,
            int64_t top_k, double top_p, double min_p, const MaybeTensor& row_temperature,
            const MaybeTensor& row_top_k, const MaybeTensor& row_top_p,
            const MaybeTensor& row_min_p) {
  const View rows("logits", logits);
  const float divisor = temperature, nucleus = top_p;
  invoke(gk_sample, gk_sample_workspace_size,
         {.logits = rows,
          .random = View("random", random),
          .ids = View("ids", ids),
          .temperature = &divisor,
          .top_k = top_k,
          .top_p = &nucleus,
          .min_p = static_cast<float>(min_p),
          .row_temperature = View("temperature", row_temperature),
          .row_top_k = View("top_k", row_top_k),
          .row_top_p = View("top_p", row_top_p),
          .row_min_p = View("min_p", row_min_p)},
         {}, rows);
}

void verify_draft(const Tensor& ids, const Tensor& accepted, const Tensor& draft_ids,
                  const Tensor& draft_probs, const Tensor& target_probs, const Tensor& random) {
  const View drafted("draft_ids", draft_ids);
  invoke(gk_verify_draft, gk_verify_draft_workspace_size,
         {.draft_ids = drafted,
          .draft_probs = View("draft_probs", draft_probs),
          .target_probs = View("target_probs", target_probs),
          .random = View("random", random),
          .ids = View("ids", ids),
          .accepted = View("accepted", accepted)},
         {}, drafted);
}

}  // namespace

// clang-format off
GK_SCHEMAS(ops) {
  ops.def("sample_out(Tensor(a!) ids, Tensor logits, Tensor random, float temperature, int top_k, "
          "float top_p, float min_p, Tensor? row_temperature, Tensor? row_top_k, "
          "Tensor? row_top_p, Tensor? row_min_p) -> ()");
  ops.def("verify_draft_out(Tensor(a!) ids, Tensor(b!) accepted, Tensor draft_ids, "
          "Tensor draft_probs, Tensor target_probs, Tensor random) -> ()");
}
// clang-format on

GK_KERNELS(ops) {
  ops.impl("sample_out", TORCH_BOX(&sample));
  ops.impl("verify_draft_out", TORCH_BOX(&verify_draft));
}

}  // namespace gk::binding
