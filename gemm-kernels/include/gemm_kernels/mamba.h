/* State-space layers: Mamba and Mamba-2. Tensors hold plain floats, and indices int32 or int64.
 *
 * In `seq_idx`, a new sequence starts at each token whose value differs from the one before.
 * A backward call takes the gradient d_NAME of each result, and writes that of each input which is
 * present, in the input's shape. */
#ifndef GEMM_KERNELS_MAMBA_H
#define GEMM_KERNELS_MAMBA_H

#include "base.h"

#ifdef __cplusplus
extern "C" {
#endif

/* out[b, c, t] = activation(bias[c] + sum over k of weight[c, k] * x[b, c, t + k - (W - 1)]) */
typedef struct gk_conv_inputs {
  size_t struct_size;
  const gk_tensor* x;              /* [B, C, T] */
  const gk_tensor* weight;         /* [C, W], with W from 2 to 4 */
  const gk_tensor* bias;           /* optional: [C] */
  const gk_tensor* seq_idx;        /* optional: [B, T] */
  const gk_tensor* initial_states; /* optional: [B, C, W - 1], the tokens before the first */
  gk_activation activation;        /* 0 or GK_SILU */
  int32_t reserved;
} gk_conv_inputs;

typedef struct gk_causal_conv_args {
  size_t struct_size;
  const gk_conv_inputs* inputs;
  const gk_tensor* out;          /* like x */
  const gk_tensor* final_states; /* optional: [B, C, W - 1], the last sequence's last tokens */
} gk_causal_conv_args;

GK_API gk_status gk_causal_conv_workspace_size(const gk_causal_conv_args* args,
                                               const gk_options* options, size_t* size);
GK_API gk_status gk_causal_conv(const gk_causal_conv_args* args, const gk_options* options,
                                void* workspace, size_t workspace_size, void* stream);

typedef struct gk_causal_conv_backward_args {
  size_t struct_size;
  const gk_conv_inputs* inputs;
  const gk_tensor* d_out;
  const gk_tensor* d_final_states; /* optional */
  const gk_tensor* d_x;
  const gk_tensor* d_weight;
  const gk_tensor* d_bias;
  const gk_tensor* d_initial_states;
} gk_causal_conv_backward_args;

GK_API gk_status gk_causal_conv_backward_workspace_size(const gk_causal_conv_backward_args* args,
                                                        const gk_options* options, size_t* size);
GK_API gk_status gk_causal_conv_backward(const gk_causal_conv_backward_args* args,
                                         const gk_options* options, void* workspace,
                                         size_t workspace_size, void* stream);

/* Goes on from the tokens in `conv_state`, and shifts the new ones into it. */
typedef struct gk_causal_conv_update_args {
  size_t struct_size;
  const gk_tensor* x;          /* [B, C] or [B, C, T] */
  const gk_tensor* conv_state; /* [B, C, L], or [slots, C, L] with indices; L is at least W - 1 */
  const gk_tensor* weight;
  const gk_tensor* bias;
  const gk_tensor* out; /* like x */
  /* Optional, [B]: the state is then a ring, and the first new token goes to this place mod L. */
  const gk_tensor* cache_seqlens;
  /* Optional, [B]: distinct slots. A row whose slot does not exist changes none, and gives zeros.
   */
  const gk_tensor* conv_state_indices;
  gk_activation activation;
  int32_t reserved;
} gk_causal_conv_update_args;

GK_API gk_status gk_causal_conv_update_workspace_size(const gk_causal_conv_update_args* args,
                                                      const gk_options* options, size_t* size);
GK_API gk_status gk_causal_conv_update(const gk_causal_conv_update_args* args,
                                       const gk_options* options, void* workspace,
                                       size_t workspace_size, void* stream);

typedef int32_t gk_state_scan_form;
enum { GK_SELECTIVE_SCAN = 0, GK_CHUNK_SCAN = 1 };

/* For each token and channel, with a state of N numbers:
 *
 *   step  = clamp(softplus(dt + dt_bias), dt_limit)
 *   state = exp(step * A) * state + step * x * B
 *   out   = (state . C + D * x) * silu(z)
 *
 * The shapes are those of GK_SELECTIVE_SCAN; then those of GK_CHUNK_SCAN. G divides dim or H. */
typedef struct gk_state_scan_inputs {
  size_t struct_size;
  const gk_tensor* x;              /* [B, dim, T]; [B, T, H, P] */
  const gk_tensor* dt;             /* [B, dim, T]; [B, T, H] */
  const gk_tensor* A;              /* [dim, N]; [H] */
  const gk_tensor* B;              /* [B, G, N, T], [B, N, T] or [dim, N]; [B, T, G, N] */
  const gk_tensor* C;              /* likewise */
  const gk_tensor* D;              /* optional: [dim]; [H] or [H, P] */
  const gk_tensor* z;              /* optional: x's shape */
  const gk_tensor* dt_bias;        /* optional: [dim]; [H] */
  const gk_tensor* initial_states; /* optional: [B, dim, N]; [B, H, P, N] */
  const gk_tensor* seq_idx;        /* optional: [B, T] */
  const float* dt_limit;           /* on the host: the least and the most; NULL for no limit */
  int32_t dt_softplus;             /* 0 leaves the softplus out */
  gk_state_scan_form form;
} gk_state_scan_inputs;

typedef struct gk_state_scan_args {
  size_t struct_size;
  const gk_state_scan_inputs* inputs;
  const gk_tensor* out;          /* like x */
  const gk_tensor* final_states; /* optional: shaped as initial_states */
  /* Both or neither, for B = 1: the state that each range of tokens leaves when run alone. The
   * first starts from initial_states. */
  const gk_tensor* cu_seqlens;    /* [S + 1] */
  const gk_tensor* varlen_states; /* as final_states, with S for B */
} gk_state_scan_args;

GK_API gk_status gk_state_scan_workspace_size(const gk_state_scan_args* args,
                                              const gk_options* options, size_t* size);
GK_API gk_status gk_state_scan(const gk_state_scan_args* args, const gk_options* options,
                               void* workspace, size_t workspace_size, void* stream);

typedef struct gk_state_scan_backward_args {
  size_t struct_size;
  const gk_state_scan_inputs* inputs;
  const gk_tensor* d_out;
  const gk_tensor* d_final_states; /* optional */
  const gk_tensor* d_x;
  const gk_tensor* d_dt;
  const gk_tensor* d_A;
  const gk_tensor* d_B;
  const gk_tensor* d_C;
  const gk_tensor* d_D;
  const gk_tensor* d_z;
  const gk_tensor* d_dt_bias;
  const gk_tensor* d_initial_states;
} gk_state_scan_backward_args;

GK_API gk_status gk_state_scan_backward_workspace_size(const gk_state_scan_backward_args* args,
                                                       const gk_options* options, size_t* size);
GK_API gk_status gk_state_scan_backward(const gk_state_scan_backward_args* args,
                                        const gk_options* options, void* workspace,
                                        size_t workspace_size, void* stream);

/* One token of the scan, in place. With a state of three axes, no tensor has an axis H or G. */
typedef struct gk_state_update_args {
  size_t struct_size;
  const gk_tensor* state;               /* [B, H, P, N], or [slots, H, P, N] with indices */
  const gk_tensor* x;                   /* [B, H, P] */
  const gk_tensor* dt;                  /* [B, H, P] */
  const gk_tensor* A;                   /* [H, P, N] */
  const gk_tensor* B;                   /* [B, G, N], or [B, N] for one group */
  const gk_tensor* C;                   /* B's shape */
  const gk_tensor* out;                 /* like x */
  const gk_tensor* D;                   /* optional: [H, P] */
  const gk_tensor* z;                   /* optional: [B, H, P] */
  const gk_tensor* dt_bias;             /* optional: [H, P] */
  const gk_tensor* state_batch_indices; /* optional: as conv_state_indices */
  const float* dt_limit;
  int32_t dt_softplus;
  int32_t reserved;
} gk_state_update_args;

GK_API gk_status gk_state_update_workspace_size(const gk_state_update_args* args,
                                                const gk_options* options, size_t* size);
GK_API gk_status gk_state_update(const gk_state_update_args* args, const gk_options* options,
                                 void* workspace, size_t workspace_size, void* stream);

/* norm(x * silu(z)) * weight + bias, or (norm(x) * weight + bias) * silu(z). Each group of columns
 * has its own RMS norm. */
typedef struct gk_gated_norm_inputs {
  size_t struct_size;
  const gk_tensor* x;      /* [..., C], of 1 to 3 axes */
  const gk_tensor* weight; /* [C] */
  const gk_tensor* bias;   /* optional: [C] */
  const gk_tensor* z;      /* optional: x's shape */
  const float* eps;        /* on the host; NULL for 1e-6 */
  int64_t group_size;      /* divides C; 0 for C */
  int32_t norm_before_gate;
  int32_t reserved;
} gk_gated_norm_inputs;

typedef struct gk_gated_norm_args {
  size_t struct_size;
  const gk_gated_norm_inputs* inputs;
  const gk_tensor* out; /* like x */
} gk_gated_norm_args;

GK_API gk_status gk_gated_norm_workspace_size(const gk_gated_norm_args* args,
                                              const gk_options* options, size_t* size);
GK_API gk_status gk_gated_norm(const gk_gated_norm_args* args, const gk_options* options,
                               void* workspace, size_t workspace_size, void* stream);

typedef struct gk_gated_norm_backward_args {
  size_t struct_size;
  const gk_gated_norm_inputs* inputs;
  const gk_tensor* d_out;
  const gk_tensor* d_x;
  const gk_tensor* d_weight;
  const gk_tensor* d_bias;
  const gk_tensor* d_z;
} gk_gated_norm_backward_args;

GK_API gk_status gk_gated_norm_backward_workspace_size(const gk_gated_norm_backward_args* args,
                                                       const gk_options* options, size_t* size);
GK_API gk_status gk_gated_norm_backward(const gk_gated_norm_backward_args* args,
                                        const gk_options* options, void* workspace,
                                        size_t workspace_size, void* stream);

#ifdef __cplusplus
}
#endif

#endif /* GEMM_KERNELS_MAMBA_H */
