/* Weights with 2:4 sparsity: of each group of four columns, a row keeps two.
 *
 * Such a weight [N, K], with K a multiple of 4, is an operand and a tensor of indices.
 * The operand's data is [N, K / 2]: the kept elements in order, as float16, bfloat16, FP8 or int8.
 * Its scale is that of the whole [N, K], in blocks of 32 or more columns.
 * The indices are uint8 [N, ceil(K / 8)]. They have two bits for each kept element, its place in
 * its group, and fill each byte from its least significant bit. A group's two places must rise;
 * if they do not, they are read as 0 and 1. */
#ifndef GEMM_KERNELS_SPARSE_H
#define GEMM_KERNELS_SPARSE_H

#include "base.h"

#ifdef __cplusplus
extern "C" {
#endif

/* As gk_gemm. `a` has b's type, or both are FP8, and its blocks span 32 or more columns too. */
typedef struct gk_sparse_gemm_args {
  size_t struct_size;
  const gk_operand* a;      /* [..., K] */
  const gk_operand* b;      /* [N, K / 2] */
  const gk_tensor* indices; /* [N, ceil(K / 8)] */
  const gk_tensor* out;     /* [..., N] */
  const gk_tensor* bias;    /* [N], optional */
  const gk_tensor* c;       /* [..., N], optional; may be the same view as out */
  const double* alpha;      /* on the host; NULL for 1 */
  const double* beta;       /* on the host; NULL for 1. With 0, c is not read */
  gk_activation activation;
  int32_t reserved; /* 0 */
} gk_sparse_gemm_args;

GK_API gk_status gk_sparse_gemm_workspace_size(const gk_sparse_gemm_args* args,
                                               const gk_options* options, size_t* size);
GK_API gk_status gk_sparse_gemm(const gk_sparse_gemm_args* args, const gk_options* options,
                                void* workspace, size_t workspace_size, void* stream);

/* As gk_linear, whose fields these are, beside `indices`. */
typedef struct gk_sparse_linear_args {
  size_t struct_size;
  const gk_tensor* x;           /* [..., K] */
  const gk_operand* weight;     /* [N, K / 2]: FP8, int8, or x's type */
  const gk_tensor* indices;     /* [N, ceil(K / 8)] */
  const gk_tensor* out;         /* [..., N], or [..., N / 2] if gated */
  const gk_tensor* bias;        /* [N], optional */
  const gk_tensor* input_scale; /* one element, optional */
  gk_activation activation;
  int32_t reserved;             /* 0 */
  const gk_tensor* norm_weight; /* [K], optional */
  const float* norm_eps;        /* on the host; NULL for 1e-6 */
  float norm_offset;
  int32_t gated;
  const gk_tensor* residual; /* like out, optional */
} gk_sparse_linear_args;

GK_API gk_status gk_sparse_linear_workspace_size(const gk_sparse_linear_args* args,
                                                 const gk_options* options, size_t* size);
GK_API gk_status gk_sparse_linear(const gk_sparse_linear_args* args, const gk_options* options,
                                  void* workspace, size_t workspace_size, void* stream);

/* The whole matrix that a weight stands for, computed in float32. */
typedef struct gk_sparse_dequantize_args {
  size_t struct_size;
  const gk_operand* q;      /* [N, K / 2] */
  const gk_tensor* indices; /* [N, ceil(K / 8)] */
  const gk_tensor* out;     /* [N, K]: float32, float16 or bfloat16 */
} gk_sparse_dequantize_args;

GK_API gk_status gk_sparse_dequantize_workspace_size(const gk_sparse_dequantize_args* args,
                                                     const gk_options* options, size_t* size);
GK_API gk_status gk_sparse_dequantize(const gk_sparse_dequantize_args* args,
                                      const gk_options* options, void* workspace,
                                      size_t workspace_size, void* stream);

#ifdef __cplusplus
}
#endif

#endif /* GEMM_KERNELS_SPARSE_H */
