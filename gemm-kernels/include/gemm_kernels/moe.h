/* Routing and mixture-of-experts layers. */
#ifndef GEMM_KERNELS_MOE_H
#define GEMM_KERNELS_MOE_H

#include "quantize.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Picks the top_k experts of each token by scoring(logits) + bias, from the best groups. */
typedef struct gk_route_args {
  size_t struct_size;
  const gk_tensor* logits;         /* [..., E]; E is at most 1024 */
  const gk_tensor* expert_ids;     /* [..., top_k], int32, written; top_k is at most 32 */
  const gk_tensor* expert_weights; /* [..., top_k], float32, written */
  const gk_tensor* bias;           /* [E], optional */
  const float* scale;              /* on the host, multiplies the weights; NULL for 1 */
  gk_scoring scoring;
  int32_t no_normalize; /* do not divide a token's weights by their sum */
  int32_t num_groups;   /* 0 for 1 */
  int32_t top_groups;   /* 0 for 1 */
  /* What ranks a group: the sum of its two largest values, or the largest. */
  gk_group_score group_score;
  int32_t reserved; /* 0 */
} gk_route_args;

GK_API gk_status gk_route_workspace_size(const gk_route_args* args, const gk_options* options,
                                         size_t* size);
GK_API gk_status gk_route(const gk_route_args* args, const gk_options* options, void* workspace,
                          size_t workspace_size, void* stream);

/* out[t] = the sum over slots s of expert_weights[t, s] * expert(expert_ids[t, s])(x[t])
 * An id outside [0, E) adds nothing. The experts are both FP8, both int8, both packed, or both of
 * x's type. Where the halves of an 8-bit gate_up were quantised apart, its scale is [E, 2, i, h]
 * and the blocks start anew in each half. */
typedef struct gk_moe_args {
  size_t struct_size;
  const gk_tensor* x;                    /* [..., H]: float32, float16 or bfloat16 */
  const gk_operand* gate_up;             /* [E, 2I, H] */
  const gk_operand* down;                /* [E, H, I] */
  const gk_tensor* expert_ids;           /* [..., top_k]: int32 or int64 */
  const gk_tensor* expert_weights;       /* [..., top_k]: float32, float16 or bfloat16 */
  const gk_tensor* out;                  /* x's sizes and type; float32 also serves float16 x */
  const gk_tensor* gate_up_bias;         /* [E, 2I], optional, ordered like gate_up's rows */
  const gk_tensor* down_bias;            /* [E, H], optional */
  const gk_gated_activation* activation; /* NULL for silu(gate) * up */
  int64_t interleaved;                   /* gate and up rows alternate; else gate rows come first */
  /* Your own activation, in place of `activation`. A run calls it on its own thread, any number of
   * times, with float32 matrices in the workspace. It fills `out` in the type that `out` states,
   * with scales if that is 8-bit, on CUDA by queueing work on `stream`. Any result but 0 ends the
   * run with GK_DEVICE_ERROR. */
  int32_t (*custom_gate)(void* user_data, const gk_tensor* gate, const gk_tensor* up,
                         const gk_operand* out, void* stream);
  void* user_data;
  /* The experts have no gate: gate_up is [E, I, H], its bias [E, I], and the inner value is the
   * activation's min(f(g), activated_limit) alone. A custom gate gets one matrix as both of its. */
  int64_t ungated;
} gk_moe_args;

GK_API gk_status gk_moe_workspace_size(const gk_moe_args* args, const gk_options* options,
                                       size_t* size);
GK_API gk_status gk_moe(const gk_moe_args* args, const gk_options* options, void* workspace,
                        size_t workspace_size, void* stream);

#ifdef __cplusplus
}
#endif

#endif /* GEMM_KERNELS_MOE_H */
