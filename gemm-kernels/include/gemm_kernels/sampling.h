/* Drawing tokens. */
#ifndef GEMM_KERNELS_SAMPLING_H
#define GEMM_KERNELS_SAMPLING_H

#include "base.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Draws a word from each row, after temperature, top-k, top-p and min-p in that order. Equal logits
 * are kept together. NaN counts as minus infinity, and a row of only those gives 0. */
typedef struct gk_sample_args {
  size_t struct_size;
  const gk_tensor* logits;  /* [B, V] or [V]: plain floats, with V up to 2^23 */
  const gk_tensor* random;  /* [B], int64, whose lowest 53 bits are random */
  const gk_tensor* ids;     /* [B], int64 */
  const float* temperature; /* on the host; NULL for 1. At 0 the first largest logit is taken */
  int64_t top_k;            /* 0 for all */
  const float* top_p;       /* on the host; NULL for 1 */
  float min_p;
  int32_t reserved;
  /* Optional, of one element or [B]: each replaces the setting above. */
  const gk_tensor* row_temperature;
  const gk_tensor* row_top_k; /* int32 or int64 */
  const gk_tensor* row_top_p;
  const gk_tensor* row_min_p;
} gk_sample_args;

GK_API gk_status gk_sample_workspace_size(const gk_sample_args* args, const gk_options* options,
                                          size_t* size);
GK_API gk_status gk_sample(const gk_sample_args* args, const gk_options* options, void* workspace,
                           size_t workspace_size, void* stream);

/* Speculative decoding: accepts a prefix of each draft and draws one more word, so that the result
 * has the target's distribution. */
typedef struct gk_verify_draft_args {
  size_t struct_size;
  const gk_tensor* draft_ids;    /* [B, n]: int32 or int64. One outside [0, V) ends the draft */
  const gk_tensor* draft_probs;  /* [B, n, V]: plain floats */
  const gk_tensor* target_probs; /* [B, n + 1, V] */
  const gk_tensor* random;       /* [B, n + 1], as gk_sample's */
  const gk_tensor* ids;          /* [B, n + 1], int64, with -1 after the last */
  const gk_tensor* accepted;     /* [B], int64 */
} gk_verify_draft_args;

GK_API gk_status gk_verify_draft_workspace_size(const gk_verify_draft_args* args,
                                                const gk_options* options, size_t* size);
GK_API gk_status gk_verify_draft(const gk_verify_draft_args* args, const gk_options* options,
                                 void* workspace, size_t workspace_size, void* stream);

#ifdef __cplusplus
}
#endif

#endif /* GEMM_KERNELS_SAMPLING_H */
