// The ops of gemm_kernels/_mhc/.
#include "library.h"

namespace gk::binding {
namespace {

void run_pre(const Tensor& post, const Tensor& comb, const Tensor& x, const Tensor* saved,
             const Tensor& streams, const Tensor& fn, const Tensor& scale, const Tensor& base,
             int64_t rounds, float eps, float norm_eps) {
  const View first("streams", streams);
  invoke(gk_mhc_pre, gk_mhc_pre_workspace_size,
         {.streams = first,
          .fn = View("fn", fn),
          .scale = View("scale", scale),
          .base = View("base", base),
          .post = View("post", post),
          .comb = View("comb", comb),
          .x = View("x", x),
          .saved = saved ? View("saved", *saved) : View(),
          .eps = &eps,
          .norm_eps = &norm_eps,
          .rounds = rounds},
         {}, first);
}

void mhc_pre(const Tensor& post, const Tensor& comb, const Tensor& x, const Tensor& streams,
             const Tensor& fn, const Tensor& scale, const Tensor& base, int64_t rounds, double eps,
             double norm_eps) {
  run_pre(post, comb, x, nullptr, streams, fn, scale, base, rounds, eps, norm_eps);
}

void mhc_pre_saving(const Tensor& post, const Tensor& comb, const Tensor& x, const Tensor& saved,
                    const Tensor& streams, const Tensor& fn, const Tensor& scale,
                    const Tensor& base, int64_t rounds, double eps, double norm_eps) {
  run_pre(post, comb, x, &saved, streams, fn, scale, base, rounds, eps, norm_eps);
}

void mhc_post(const Tensor& out, const Tensor& y, const Tensor& streams, const Tensor& post,
              const Tensor& comb) {
  const View first("streams", streams);
  invoke(gk_mhc_post, gk_mhc_post_workspace_size,
         {.y = View("y", y),
          .streams = first,
          .post = View("post", post),
          .comb = View("comb", comb),
          .out = View("out", out)},
         {}, first);
}

void mhc_pre_backward(const Tensor& grad_streams, const Tensor& grad_fn, const Tensor& grad_scale,
                      const Tensor& grad_base, const Tensor& streams, const Tensor& fn,
                      const Tensor& scale, const Tensor& base, const Tensor& saved,
                      const Tensor& grad_post, const Tensor& grad_comb, const Tensor& grad_x,
                      int64_t rounds, double eps) {
  const View first("streams", streams);
  const float narrow_eps = eps;
  invoke(gk_mhc_pre_backward, gk_mhc_pre_backward_workspace_size,
         {.streams = first,
          .fn = View("fn", fn),
          .scale = View("scale", scale),
          .base = View("base", base),
          .saved = View("saved", saved),
          .grad_post = View("grad_post", grad_post),
          .grad_comb = View("grad_comb", grad_comb),
          .grad_x = View("grad_x", grad_x),
          .grad_streams = View("grad_streams", grad_streams),
          .grad_fn = View("grad_fn", grad_fn),
          .grad_scale = View("grad_scale", grad_scale),
          .grad_base = View("grad_base", grad_base),
          .eps = &narrow_eps,
          .rounds = rounds},
         {}, first);
}

void mhc_post_backward(const Tensor& grad_y, const Tensor& grad_streams, const Tensor& grad_post,
                       const Tensor& grad_comb, const Tensor& y, const Tensor& streams,
                       const Tensor& post, const Tensor& comb, const Tensor& grad_out) {
  const View first("streams", streams);
  invoke(gk_mhc_post_backward, gk_mhc_post_backward_workspace_size,
         {.y = View("y", y),
          .streams = first,
          .post = View("post", post),
          .comb = View("comb", comb),
          .grad_out = View("grad_out", grad_out),
          .grad_y = View("grad_y", grad_y),
          .grad_streams = View("grad_streams", grad_streams),
          .grad_post = View("grad_post", grad_post),
          .grad_comb = View("grad_comb", grad_comb)},
         {}, first);
}

}  // namespace

// clang-format off
#define GK_PRE_RESULTS "Tensor(a!) post, Tensor(b!) comb, Tensor(c!) x, "
#define GK_PRE_INPUTS "Tensor streams, Tensor fn, Tensor scale, Tensor base, "

GK_SCHEMAS(ops) {
  ops.def("mhc_pre_out(" GK_PRE_RESULTS GK_PRE_INPUTS "int rounds, float eps, float norm_eps) -> ()");
  ops.def("mhc_pre_saving_out(" GK_PRE_RESULTS "Tensor(d!) saved, " GK_PRE_INPUTS
          "int rounds, float eps, float norm_eps) -> ()");
  ops.def("mhc_post_out(Tensor(a!) out, Tensor y, Tensor streams, Tensor post, Tensor comb) -> ()");
  ops.def("mhc_pre_backward_out(Tensor(a!) grad_streams, Tensor(b!) grad_fn, "
          "Tensor(c!) grad_scale, Tensor(d!) grad_base, " GK_PRE_INPUTS "Tensor saved, "
          "Tensor grad_post, Tensor grad_comb, Tensor grad_x, int rounds, float eps) -> ()");
  ops.def("mhc_post_backward_out(Tensor(a!) grad_y, Tensor(b!) grad_streams, "
          "Tensor(c!) grad_post, Tensor(d!) grad_comb, Tensor y, Tensor streams, Tensor post, "
          "Tensor comb, Tensor grad_out) -> ()");
}
// clang-format on

GK_KERNELS(ops) {
  ops.impl("mhc_pre_out", TORCH_BOX(&mhc_pre));
  ops.impl("mhc_pre_saving_out", TORCH_BOX(&mhc_pre_saving));
  ops.impl("mhc_post_out", TORCH_BOX(&mhc_post));
  ops.impl("mhc_pre_backward_out", TORCH_BOX(&mhc_pre_backward));
  ops.impl("mhc_post_backward_out", TORCH_BOX(&mhc_post_backward));
}

}  // namespace gk::binding
