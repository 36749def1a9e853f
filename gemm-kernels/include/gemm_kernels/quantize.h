/* Quantisers, gates and norms. */
#ifndef GEMM_KERNELS_QUANTIZE_H
#define GEMM_KERNELS_QUANTIZE_H

#include "base.h"

#ifdef __cplusplus
extern "C" {
#endif

/* For each block: scale = max(amax, 1e-30) / the largest value of the type; data = x * (1 / scale).
 */
typedef struct gk_quantize_args {
  size_t struct_size;
  const gk_tensor* x;    /* [..., K]: float32, float16 or bfloat16 */
  const gk_operand* out; /* FP8 or int8 data of x's sizes and float32 scales; both are written */
  int64_t power_of_two;  /* round each scale up to a power of two */
  double amax_floor;     /* in place of 1e-30, which is also the least; 0 for that */
} gk_quantize_args;

GK_API gk_status gk_quantize_workspace_size(const gk_quantize_args* args, const gk_options* options,
                                            size_t* size);
GK_API gk_status gk_quantize(const gk_quantize_args* args, const gk_options* options,
                             void* workspace, size_t workspace_size, void* stream);

/* Quantises x.T as gk_quantize would, and optionally x from the same read, for a backward pass.
 * x's rows are padded with zeros to whole blocks of 128, so P is R rounded up.
 *
 * With `offsets`, each group of rows is padded on its own, the rows after the last offset follow as
 * one more group, and zeros fill the rest of P = 128 * (floor(R / 128) + G + 1). */
typedef struct gk_quantize_transposed_args {
  size_t struct_size;
  const gk_tensor* x;           /* [R, C], or [B, R, C] without offsets: plain floats */
  const gk_operand* transposed; /* [..., C, P], written: blocks of 1 x 128 or 128 x 128 */
  const gk_operand* out;        /* x's sizes, optional, written: blocks of 1 x 128 */
  const gk_tensor* offsets;     /* [G], optional, as for gk_grouped_gemm */
  const gk_tensor* block_ends;  /* [G], int32, written with offsets: for gk_k_grouped_gemm */
} gk_quantize_transposed_args;

GK_API gk_status gk_quantize_transposed_workspace_size(const gk_quantize_transposed_args* args,
                                                       const gk_options* options, size_t* size);
GK_API gk_status gk_quantize_transposed(const gk_quantize_transposed_args* args,
                                        const gk_options* options, void* workspace,
                                        size_t workspace_size, void* stream);

/* out = data * scale */
typedef struct gk_dequantize_args {
  size_t struct_size;
  const gk_operand* q;  /* [..., K]: FP8, int8, uint8 or packed weights */
  const gk_tensor* out; /* q's sizes: float32, float16 or bfloat16 */
} gk_dequantize_args;

GK_API gk_status gk_dequantize_workspace_size(const gk_dequantize_args* args,
                                              const gk_options* options, size_t* size);
GK_API gk_status gk_dequantize(const gk_dequantize_args* args, const gk_options* options,
                               void* workspace, size_t workspace_size, void* stream);

/* With g = min(gate, gate_limit) and cap(x, c) = c * tanh(x / c), an expert's inner value is
 *   min(f(g), activated_limit) * (clamp(cap(up, up_cap), -up_limit, up_limit) + up_offset)
 * For SiLU, f(g) = cap(g, gate_cap) * sigmoid(alpha * g); the others take no alpha or gate_cap. */
typedef struct gk_gated_activation {
  size_t struct_size;
  const float* alpha;      /* on the host, like the limits; NULL for 1 */
  const float* gate_limit; /* NULL for none, like the next two */
  const float* activated_limit;
  const float* up_limit;
  gk_activation function; /* f; 0 for GK_SILU */
  float up_offset;
  float gate_cap; /* 0 for none, like the next */
  float up_cap;
} gk_gated_activation;

/* Quantises the activation of `gate` and `up` as gk_quantize would, in one pass. */
typedef struct gk_quantize_gated_args {
  size_t struct_size;
  const gk_tensor* gate;                 /* [..., K]: float32, float16 or bfloat16 */
  const gk_tensor* up;                   /* gate's sizes and type */
  const gk_operand* out;                 /* written; a block is 32, 64, 128 or all of one row */
  const gk_gated_activation* activation; /* NULL for silu(gate) * up */
  int64_t power_of_two;
} gk_quantize_gated_args;

GK_API gk_status gk_quantize_gated_workspace_size(const gk_quantize_gated_args* args,
                                                  const gk_options* options, size_t* size);
GK_API gk_status gk_quantize_gated(const gk_quantize_gated_args* args, const gk_options* options,
                                   void* workspace, size_t workspace_size, void* stream);

/* Quantises v / sqrt(mean(v * v) + eps) * weight + bias as gk_quantize would, in one pass.
 * v is a row of x, or of sum = x + residual, less its mean if `subtract_mean` is set. */
typedef struct gk_quantize_norm_args {
  size_t struct_size;
  const gk_tensor* x;      /* [..., K]: float32, float16 or bfloat16 */
  const gk_operand* out;   /* written; a block is 32, 64, 128 or all of one row */
  const gk_tensor* weight; /* [K], optional, like bias */
  const gk_tensor* bias;
  const gk_tensor* residual; /* x's sizes and type, optional */
  const gk_tensor* sum;  /* written if there is a residual; may be the same view as it, or as x */
  const float* eps;      /* on the host; NULL for 1e-6 */
  int32_t subtract_mean; /* LayerNorm; else RMSNorm */
  int32_t power_of_two;
} gk_quantize_norm_args;

GK_API gk_status gk_quantize_norm_workspace_size(const gk_quantize_norm_args* args,
                                                 const gk_options* options, size_t* size);
GK_API gk_status gk_quantize_norm(const gk_quantize_norm_args* args, const gk_options* options,
                                  void* workspace, size_t workspace_size, void* stream);

/* gk_quantize_norm's values, not quantised. The fields are as there. */
typedef struct gk_norm_args {
  size_t struct_size;
  const gk_tensor* x;
  const gk_tensor* out; /* x's sizes and type */
  const gk_tensor* weight;
  const gk_tensor* bias;
  const gk_tensor* residual;
  const gk_tensor* sum;
  const float* eps;
  int32_t subtract_mean;
  float weight_offset; /* added to each weight */
} gk_norm_args;

GK_API gk_status gk_norm_workspace_size(const gk_norm_args* args, const gk_options* options,
                                        size_t* size);
GK_API gk_status gk_norm(const gk_norm_args* args, const gk_options* options, void* workspace,
                         size_t workspace_size, void* stream);

#ifdef __cplusplus
}
#endif

#endif /* GEMM_KERNELS_QUANTIZE_H */
