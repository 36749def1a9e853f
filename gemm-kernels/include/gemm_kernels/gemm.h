/* Matrix products. */
#ifndef GEMM_KERNELS_GEMM_H
#define GEMM_KERNELS_GEMM_H

#include "base.h"

#ifdef __cplusplus
extern "C" {
#endif

/* out = activation(alpha * a @ b.T + beta * c + bias)
 * `a` and `b` are both FP8, both integers of 8 or 4 bits, both binary, or of one plain float type;
 * or `a` is plain floats and `b` packed weights. Strides carry any transposition.
 *
 * Integers sum exactly, and binary operands give popcount(a xor b). With either, `out` and `c` may
 * also be int8, uint8 or int32, and `bias` int32. An int32 `out` needs operands without scales. */
typedef struct gk_gemm_args {
  size_t struct_size;
  const gk_operand* a;   /* [..., K] */
  const gk_operand* b;   /* [N, K] */
  const gk_tensor* out;  /* [..., N]: plain floats or FP8 */
  const gk_tensor* bias; /* [N], optional */
  const gk_tensor* c;    /* [..., N], optional; may be the same view as out */
  const float* alpha;    /* on the host; NULL for 1 */
  const float* beta;     /* on the host; NULL for 1. With 0, c is not read */
  gk_activation activation;
  int32_t reserved; /* 0 */
  /* In place of alpha and beta. An int32 result uses all their bits, and any other a float's. */
  const double* alpha64;
  const double* beta64;
} gk_gemm_args;

GK_API gk_status gk_gemm_workspace_size(const gk_gemm_args* args, const gk_options* options,
                                        size_t* size);
GK_API gk_status gk_gemm(const gk_gemm_args* args, const gk_options* options, void* workspace,
                         size_t workspace_size, void* stream);

/* out = activation(norm(x) @ weight.T + bias), or that sum plus a residual.
 * For an FP8 or int8 weight, each row of x is first quantised to that type, in the weight's blocks
 * along K. */
typedef struct gk_linear_args {
  size_t struct_size;
  const gk_tensor* x;           /* [..., K]: float32, float16 or bfloat16 */
  const gk_operand* weight;     /* [N, K]: FP8, int8, packed weights, or x's type */
  const gk_tensor* out;         /* [..., N]: plain floats or FP8 */
  const gk_tensor* bias;        /* [N], optional */
  const gk_tensor* input_scale; /* one element, optional: quantise all of x with this scale */
  gk_activation activation;
  int32_t reserved;             /* 0 */
  const gk_tensor* norm_weight; /* [K], optional: first an RMS norm of x, as by gk_norm */
  const float* norm_eps;        /* on the host; NULL for 1e-6 */
  float norm_offset;            /* added to each norm_weight */
  /* out is [..., N / 2], of plain floats: the activation of the first half of the sums, times the
   * second half. Here GK_NO_ACTIVATION means GK_SILU. */
  int32_t gated;
  /* Like out, and may be the same view. Not beside a gate or an activation. */
  const gk_tensor* residual;
} gk_linear_args;

GK_API gk_status gk_linear_workspace_size(const gk_linear_args* args, const gk_options* options,
                                          size_t* size);
GK_API gk_status gk_linear(const gk_linear_args* args, const gk_options* options, void* workspace,
                           size_t workspace_size, void* stream);

/* out[g] = a[g] @ b[g].T, for FP8 or one plain type. Strides may put the axes in any order. */
typedef struct gk_batched_gemm_args {
  size_t struct_size;
  const gk_operand* a;  /* [G, M, K] */
  const gk_operand* b;  /* [G, N, K] */
  const gk_tensor* out; /* [G, M, N] */
} gk_batched_gemm_args;

GK_API gk_status gk_batched_gemm_workspace_size(const gk_batched_gemm_args* args,
                                                const gk_options* options, size_t* size);
GK_API gk_status gk_batched_gemm(const gk_batched_gemm_args* args, const gk_options* options,
                                 void* workspace, size_t workspace_size, void* stream);

/* Multiplies each group's rows of `a` by its own b[g].T. Give one of `offsets`, `counts` and
 * `row_groups`: int32 or int64, on the tensors' device. Offsets and counts are [G], and are clamped
 * to the rows that exist.
 *
 * `row_groups` is [T], for groups that are padded to runs of `run_rows` rows and lie in any order.
 * A run's first row gives its group, and a run with no group in [0, G) is skipped. */
typedef struct gk_grouped_gemm_args {
  size_t struct_size;
  const gk_operand* a;         /* [T, K], or [G, M, K] with counts */
  const gk_operand* b;         /* [G, N, K] */
  const gk_tensor* out;        /* [T, N] or [G, M, N] */
  const gk_tensor* offsets;    /* the row of `a` at which each group ends */
  const gk_tensor* counts;     /* how many of its M rows each group uses */
  int64_t expected_rows;       /* per group, a hint for the planner */
  int64_t zero_unused;         /* write zeros to the rows that no group holds, instead of nothing */
  const gk_tensor* row_groups; /* the group of each row; not with zero_unused */
  int64_t run_rows;            /* 0 for 128 */
} gk_grouped_gemm_args;

GK_API gk_status gk_grouped_gemm_workspace_size(const gk_grouped_gemm_args* args,
                                                const gk_options* options, size_t* size);
GK_API gk_status gk_grouped_gemm(const gk_grouped_gemm_args* args, const gk_options* options,
                                 void* workspace, size_t workspace_size, void* stream);

/* out[g] = a[:, K_g] @ b[:, K_g].T + c[g]: the weight gradients of a grouped product.
 * K_g is the blocks of 128 from block_ends[g - 1], or 0, up to block_ends[g]. Both are clamped to
 * the blocks that exist, and a group with none sums to zero.
 *
 * With `sizes` in place of `block_ends`, a and b have no gaps, and their memory holds a row-major
 * [M, sizes[g]] or [N, sizes[g]] matrix for each group in turn. Scales lie as without it. */
typedef struct gk_k_grouped_gemm_args {
  size_t struct_size;
  const gk_operand* a;         /* [M, K] */
  const gk_operand* b;         /* [N, K] */
  const gk_tensor* out;        /* [G, M, N]: float32, float16 or bfloat16 */
  const gk_tensor* block_ends; /* [G]: int32 or int64 */
  const gk_tensor* c;          /* [G, M, N], optional; may be the same view as out */
  const int64_t* sizes;        /* [G], on the host: multiples of 128 that add up to K */
} gk_k_grouped_gemm_args;

GK_API gk_status gk_k_grouped_gemm_workspace_size(const gk_k_grouped_gemm_args* args,
                                                  const gk_options* options, size_t* size);
GK_API gk_status gk_k_grouped_gemm(const gk_k_grouped_gemm_args* args, const gk_options* options,
                                   void* workspace, size_t workspace_size, void* stream);

#ifdef __cplusplus
}
#endif

#endif /* GEMM_KERNELS_GEMM_H */
