/* The indexer of DeepSeek's sparse attention, which scores each key for each query:
 * logit[i, j] = key_scale[j] * sum over h of weights[i, h] * relu(q[i, h] . keys[j]) */
#ifndef GEMM_KERNELS_INDEXER_H
#define GEMM_KERNELS_INDEXER_H

#include "base.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Query i scores the keys from starts[i] up to ends[i]. That range is clamped to the keys that
 * exist and to the columns of `out`. */
typedef struct gk_indexer_logits_args {
  size_t struct_size;
  const gk_tensor* q;         /* [T, H, D]: e4m3 */
  const gk_tensor* keys;      /* [N, D]: e4m3 */
  const gk_tensor* key_scale; /* [N] or [N, 1]: float32 */
  const gk_tensor* weights;   /* [T, H]: plain floats */
  const gk_tensor* starts;    /* [T]: int32 or int64 */
  const gk_tensor* ends;      /* [T]: int32 or int64 */
  const gk_tensor* out;       /* [T, any]: plain floats */
  int32_t fill_unused;        /* write minus infinity outside each range, instead of nothing */
  int32_t from_start;         /* a row's first column is for its first key, instead of key 0 */
} gk_indexer_logits_args;

GK_API gk_status gk_indexer_logits_workspace_size(const gk_indexer_logits_args* args,
                                                  const gk_options* options, size_t* size);
GK_API gk_status gk_indexer_logits(const gk_indexer_logits_args* args, const gk_options* options,
                                   void* workspace, size_t workspace_size, void* stream);

/* The same for B sequences of n queries each, whose keys lie in pages of S. A page has no gaps, and
 * holds S keys of D e4m3 values, and then their S float32 scales. A key whose page does not exist
 * scores minus infinity. */
typedef struct gk_paged_indexer_logits_args {
  size_t struct_size;
  const gk_tensor* q;       /* [B * n, H, D]: e4m3 */
  const gk_tensor* cache;   /* [P, S, 1, D + 4]: uint8 */
  const gk_tensor* weights; /* [B * n, H]: plain floats */
  /* int32 or int64. [B, n]: how many keys each query scores. [B]: how many a sequence's last query
   * does, and each earlier one scores one fewer. Clamped to the table and the columns of `out`. */
  const gk_tensor* lengths;
  const gk_tensor* page_table; /* [B, any]: int32 or int64 */
  const gk_tensor* out;        /* [B * n, any]: plain floats */
  int32_t fill_unused;
  int32_t reserved; /* 0 */
} gk_paged_indexer_logits_args;

GK_API gk_status gk_paged_indexer_logits_workspace_size(const gk_paged_indexer_logits_args* args,
                                                        const gk_options* options, size_t* size);
GK_API gk_status gk_paged_indexer_logits(const gk_paged_indexer_logits_args* args,
                                         const gk_options* options, void* workspace,
                                         size_t workspace_size, void* stream);

#ifdef __cplusplus
}
#endif

#endif /* GEMM_KERNELS_INDEXER_H */
