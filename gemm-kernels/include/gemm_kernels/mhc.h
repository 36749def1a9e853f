/* Hyper-connections: the steps before and after a layer that has 4 residual streams of D columns.
 *
 * All tensors are plain floats, and all arithmetic is in fp32 or better. A token's results never
 * depend on the other tokens. */
#ifndef GEMM_KERNELS_MHC_H
#define GEMM_KERNELS_MHC_H

#include "base.h"

#ifdef __cplusplus
extern "C" {
#endif

/* A token's 24 mixes are `fn` times its streams, which are joined and RMS-normed. They fall into
 * groups of 4, 4 and 16, whose logits are mix * scale[group] + base:
 *
 *   x    = the sum over i of (sigmoid(first logits)[i] + eps) * streams[i]
 *   post = 2 * sigmoid(second logits)
 *   comb = softmax(each row of the last logits, 4 x 4) + eps, after Sinkhorn's rounds
 *
 * A round divides each row by its sum plus eps, then each column. The first leaves the rows. */
typedef struct gk_mhc_pre_args {
  size_t struct_size;
  const gk_tensor* streams; /* [..., 4, D] */
  const gk_tensor* fn;      /* [24, 4 * D] */
  const gk_tensor* scale;   /* [3] */
  const gk_tensor* base;    /* [24] */
  const gk_tensor* post;    /* [..., 4], float32 */
  const gk_tensor* comb;    /* [..., 4, 4], float32 */
  const gk_tensor* x;       /* [..., D], of the streams' type */
  const gk_tensor* saved;   /* optional, [..., 25], float32: for the backward pass */
  const float* eps;         /* on the host; NULL for 1e-6 */
  const float* norm_eps;    /* likewise */
  int64_t rounds;           /* up to 1000; 0 for 20 */
} gk_mhc_pre_args;

GK_API gk_status gk_mhc_pre_workspace_size(const gk_mhc_pre_args* args, const gk_options* options,
                                           size_t* size);
GK_API gk_status gk_mhc_pre(const gk_mhc_pre_args* args, const gk_options* options, void* workspace,
                            size_t workspace_size, void* stream);

/* out[j] = post[j] * y + the sum over i of comb[i, j] * streams[i], for each token. */
typedef struct gk_mhc_post_args {
  size_t struct_size;
  const gk_tensor* y;       /* [..., D], of the streams' type */
  const gk_tensor* streams; /* [..., 4, D] */
  const gk_tensor* post;    /* [..., 4] */
  const gk_tensor* comb;    /* [..., 4, 4] */
  const gk_tensor* out;     /* as `streams` */
} gk_mhc_post_args;

GK_API gk_status gk_mhc_post_workspace_size(const gk_mhc_post_args* args, const gk_options* options,
                                            size_t* size);
GK_API gk_status gk_mhc_post(const gk_mhc_post_args* args, const gk_options* options,
                             void* workspace, size_t workspace_size, void* stream);

/* The backward passes take the tokens on one axis. Each gradient, `grad_NAME`, has the shape and
 * type of NAME in the forward call. Those that are results are overwritten, not added to. */
typedef struct gk_mhc_pre_backward_args {
  size_t struct_size;
  const gk_tensor* streams; /* [T, 4, D] */
  const gk_tensor* fn;
  const gk_tensor* scale;
  const gk_tensor* base;
  const gk_tensor* saved;
  const gk_tensor* grad_post;
  const gk_tensor* grad_comb;
  const gk_tensor* grad_x;
  const gk_tensor* grad_streams; /* this and the next three are the results */
  const gk_tensor* grad_fn;
  const gk_tensor* grad_scale;
  const gk_tensor* grad_base;
  const float* eps; /* this and `rounds` as in the forward call */
  int64_t rounds;
} gk_mhc_pre_backward_args;

GK_API gk_status gk_mhc_pre_backward_workspace_size(const gk_mhc_pre_backward_args* args,
                                                    const gk_options* options, size_t* size);
GK_API gk_status gk_mhc_pre_backward(const gk_mhc_pre_backward_args* args,
                                     const gk_options* options, void* workspace,
                                     size_t workspace_size, void* stream);

typedef struct gk_mhc_post_backward_args {
  size_t struct_size;
  const gk_tensor* y;
  const gk_tensor* streams; /* [T, 4, D] */
  const gk_tensor* post;
  const gk_tensor* comb;
  const gk_tensor* grad_out;
  const gk_tensor* grad_y; /* this and the next three are the results */
  const gk_tensor* grad_streams;
  const gk_tensor* grad_post;
  const gk_tensor* grad_comb;
} gk_mhc_post_backward_args;

GK_API gk_status gk_mhc_post_backward_workspace_size(const gk_mhc_post_backward_args* args,
                                                     const gk_options* options, size_t* size);
GK_API gk_status gk_mhc_post_backward(const gk_mhc_post_backward_args* args,
                                      const gk_options* options, void* workspace,
                                      size_t workspace_size, void* stream);

#ifdef __cplusplus
}
#endif

#endif /* GEMM_KERNELS_MHC_H */
