/* The C interface of gemm-kernels: low-precision matrix products and mixture-of-experts layers.
 *
 * Every struct starts with `struct_size`, which the caller sets to its sizeof, and is passed by
 * pointer. Zero, or NULL, in any other field means its default. Later versions only append fields:
 * a shorter struct is accepted, and a longer one if the part that the library does not know is
 * zero.
 *
 * Each operation has two calls. `gk_X_workspace_size` validates the arguments and tells how much
 * scratch memory they need; it reads no tensor's data and starts no work. `gk_X` validates, then
 * runs: on the CPU before it returns, on CUDA by queueing work on `stream`, a cudaStream_t.
 * A call that refuses its arguments has written nothing. Any thread may make any call.
 */
#ifndef GEMM_KERNELS_H
#define GEMM_KERNELS_H

#include <stddef.h>
#include <stdint.h>

/* Define GK_API as empty to keep these functions private to the binary that compiles them in. */
#ifndef GK_API
#define GK_API __attribute__((visibility("default")))
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* Rises when functions, fields or constants are added. Nothing is ever removed or changed. */
#define GK_ABI_VERSION 8

typedef int32_t gk_status;
enum {
  GK_OK = 0,
  GK_INVALID_VALUE = 1,
  GK_INVALID_TYPE = 2,
  GK_UNSUPPORTED = 3, /* valid, but not on this device or in this build */
  GK_WORKSPACE_TOO_SMALL = 4,
  GK_DEVICE_ERROR = 5 /* CUDA failed, or the host ran out of memory */
};

typedef int32_t gk_dtype;
enum {
  GK_FLOAT32 = 1,
  GK_FLOAT16 = 2,
  GK_BFLOAT16 = 3,
  GK_FLOAT8_E4M3 = 4, /* no infinity; the largest value is 448 */
  GK_FLOAT8_E5M2 = 5,
  GK_FLOAT8_E8M0 = 6, /* a power of two, for scales */
  GK_INT32 = 7,
  GK_INT64 = 8,
  GK_INT8 = 9,
  GK_UINT8 = 10,
  /* Packed types, for operands only. Elements fill each byte from its least significant bit. Sizes
   * and strides still count elements; strides before the last two axes are whole bytes. */
  GK_INT4 = 11,
  GK_UINT4 = 12,
  GK_BINARY = 13,
  GK_NF4 = 14,         /* an index into the 16 values of 4-bit NormalFloat */
  GK_FLOAT4_E2M1 = 15, /* with an e8m0 scale for each 32, this is MXFP4 */
  GK_FP4 = 16,         /* an index into the 16 values of bitsandbytes' FP4 */
  GK_NVFP4 = 17,       /* e2m1 again, usually with an e4m3 scale for each 16 and a global scale */
  /* Weights of one byte that, like 4-bit ones, meet plain floats as those are. */
  GK_PACKED_INT8 = 18,
  GK_PACKED_UINT8 = 19,
  GK_PACKED_E4M3 = 20
};

typedef int32_t gk_device_type;
enum { GK_CPU = 0, GK_CUDA = 1 };

typedef int32_t gk_activation;
enum {
  GK_NO_ACTIVATION = 0,
  GK_RELU = 1,
  GK_GELU = 2,
  GK_GELU_TANH = 3,
  GK_SILU = 4,
  GK_RELU2 = 5 /* the square of ReLU */
};

typedef int32_t gk_scoring;
enum { GK_SOFTMAX = 0, GK_SIGMOID = 1, GK_SQRT_SOFTPLUS = 2, GK_RAW_LOGITS = 3 };

typedef int32_t gk_group_score;
enum { GK_GROUP_TOP_TWO = 0, GK_GROUP_MAX = 1 };

enum { GK_MAX_RANK = 16, GK_WHOLE_AXIS = -1 };

/* A view of memory that the caller owns. All tensors of a call lie on one device. */
typedef struct gk_tensor {
  size_t struct_size;
  void* data; /* aligned to one element; may be NULL only if the tensor is empty */
  gk_dtype dtype;
  gk_device_type device_type;
  int32_t device_index;
  int32_t rank;
  const int64_t* sizes;
  const int64_t* strides; /* in elements, not negative; NULL for row-major with no gaps */
} gk_tensor;

/* Stands for data * scale. Plain floats and binary data take no scale; without one, it is 1.
 *
 * `scale` has the data's sizes, with the last two divided by the block and rounded up, or it is a
 * single element for the whole tensor. Its type is float32, float16, bfloat16 or e8m0.
 * A scale for each row may leave out the last axis, and one for each matrix the last two.
 * A block is 1, 32, 64, 128 or GK_WHOLE_AXIS; 0 means the one that fits the scale's sizes.
 *
 * Packed weights are all packed types but binary. They also take blocks of 16 and, beside plain
 * floats, e4m3 scales. */
typedef struct gk_operand {
  size_t struct_size;
  const gk_tensor* data;
  const gk_tensor* scale;
  int32_t block_rows;
  int32_t block_cols;
  /* The rest is optional, and for packed weights [N, K] or [G, N, K] beside plain floats. */
  const gk_tensor* zero_point; /* uint8, of the scale's sizes: unsigned (data - it) * scale */
  /* [K] or [G, K], int32: the matrix's column k is column order[k] of the above, clamped to those
   * that exist. It is usually a permutation. */
  const gk_tensor* order;
  /* float32: one element, or one for each matrix or row. It multiplies all of the above; in a
   * product, by multiplying the fp32 sums. */
  const gk_tensor* global_scale;
  /* 0, or GK_FLOAT8_E4M3 for 4-bit weights beside float16 or bfloat16: a product then rounds both
   * sides to FP8. The weights are packed along K, with a scale for each 16 or more columns. */
  gk_dtype compute_dtype;
  int32_t reserved; /* 0 */
} gk_operand;

/* How to run. Each call takes NULL for all the defaults. */
typedef struct gk_options {
  size_t struct_size;
  int32_t batch_invariant;     /* a row's bits do not depend on the other rows or their number */
  int32_t no_dependent_launch; /* no kernel starts before the one ahead of it has ended */
  int64_t max_sms;             /* the most SMs that a product occupies; 0 for all */
  /* If the workspace is too small, a run calls this once, before it starts any work, and uses the
   * result instead. The memory stays the caller's. NULL is answered by GK_WORKSPACE_TOO_SMALL. */
  void* (*get_workspace)(void* user_data, size_t size);
  void* user_data;
  /* Receives text with a line for each product's plan. The wording is for people and may change.
   * The text lasts until this thread next asks for it or for `candidates`. */
  const char** plan;
  /* For tuning: receives, in the same way, the plans that the call could have had. */
  const char** candidates;
  /* For tuning: one of those lines, to use in place of the planner's choice. */
  const char* forced_plan;
} gk_options;

/* The GK_ABI_VERSION that the library was built with. */
GK_API int32_t gk_abi_version(void);

/* Why this thread's latest failed call failed. Never NULL; it lasts until the next such call. */
GK_API const char* gk_last_error(void);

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

/* Causal attention of each sequence's newest tokens over a paged cache, which holds them already.
 * Key j of sequence b is slot j % page size of page page_table[b, j / page size]. Keys past the
 * table's end, or in a page that does not exist, are left out. Indices are int32 or int64. */
typedef struct gk_paged_attention_args {
  size_t struct_size;
  const gk_tensor* q; /* [B, T, heads, size], or [all tokens, heads, size] with cu_seqlens_q */
  const gk_tensor* k_cache;      /* [pages, page size, KV heads, size]: plain floats or FP8 */
  const gk_tensor* v_cache;      /* likewise, with a size of its own; may overlap k_cache */
  const gk_tensor* page_table;   /* [B, most pages] */
  const gk_tensor* lengths;      /* [B]: each sequence's keys, the new tokens included */
  const gk_tensor* out;          /* q's sizes with v_cache's last; any plain float type */
  const gk_tensor* lse;          /* q's sizes without the last, float32, optional */
  const gk_tensor* cu_seqlens_q; /* [B + 1], optional: where each sequence's tokens start */
  const gk_tensor* k_scale;      /* one element or [KV heads], optional: multiplies the cache */
  const gk_tensor* v_scale;
  const gk_tensor* sinks; /* [heads], optional: one more logit, which has no value */
  const float* scale;     /* on the host; NULL for size^-0.5 */
  int64_t window;         /* how many keys a token sees, its own included; 0 for all */
  float softcap;          /* a logit x becomes softcap * tanh(x / softcap); 0 for none */
  int32_t reserved;
} gk_paged_attention_args;

GK_API gk_status gk_paged_attention_workspace_size(const gk_paged_attention_args* args,
                                                   const gk_options* options, size_t* size);
GK_API gk_status gk_paged_attention(const gk_paged_attention_args* args, const gk_options* options,
                                    void* workspace, size_t workspace_size, void* stream);

/* Writes the newest tokens' keys and values, over their scales, where gk_paged_attention reads
 * them. The fields are as there. A token without a slot is not written. */
typedef struct gk_append_kv_args {
  size_t struct_size;
  const gk_tensor* k; /* like q, with KV heads */
  const gk_tensor* v; /* NULL, like v_cache, where the values are the keys' first columns */
  const gk_tensor* k_cache;
  const gk_tensor* v_cache;
  const gk_tensor* page_table;
  const gk_tensor* lengths;
  const gk_tensor* cu_seqlens_q;
  const gk_tensor* k_scale;
  const gk_tensor* v_scale;
} gk_append_kv_args;

GK_API gk_status gk_append_kv_workspace_size(const gk_append_kv_args* args,
                                             const gk_options* options, size_t* size);
GK_API gk_status gk_append_kv(const gk_append_kv_args* args, const gk_options* options,
                              void* workspace, size_t workspace_size, void* stream);

/* Turns pairs of each head's first columns by their token's angles, and copies the other columns.
 * A position that the tables lack turns them to NaN. */
typedef struct gk_rope_args {
  size_t struct_size;
  const gk_tensor* x;         /* [B, T, heads, size] or [T, heads, size]: plain floats */
  const gk_tensor* cos;       /* [positions, pairs]: plain floats */
  const gk_tensor* sin;       /* cos's sizes and type */
  const gk_tensor* out;       /* x's sizes; any plain float type */
  const gk_tensor* positions; /* [T] or [B, T], int32 or int64; NULL for 0 to T - 1 */
  int64_t interleaved;        /* a pair is two neighbours; else columns i and pairs + i */
} gk_rope_args;

GK_API gk_status gk_rope_workspace_size(const gk_rope_args* args, const gk_options* options,
                                        size_t* size);
GK_API gk_status gk_rope(const gk_rope_args* args, const gk_options* options, void* workspace,
                         size_t workspace_size, void* stream);

/* In one pass: an RMS norm of each head of q and k, gk_rope of both, and gk_append_kv. The fields
 * are as in those, but without `positions` a token's position is that in the cache. */
typedef struct gk_rope_append_args {
  size_t struct_size;
  const gk_tensor* q; /* like k, with heads of its own */
  const gk_tensor* k;
  const gk_tensor* v;
  const gk_tensor* cos;
  const gk_tensor* sin;
  const gk_tensor* k_cache;
  const gk_tensor* v_cache;
  const gk_tensor* page_table;
  const gk_tensor* lengths;
  const gk_tensor* out; /* what becomes of q */
  const gk_tensor* positions;
  const gk_tensor* cu_seqlens_q;
  const gk_tensor* k_scale;
  const gk_tensor* v_scale;
  const gk_tensor* q_weight; /* [size]; NULL for no norm, like the next */
  const gk_tensor* k_weight;
  const float* eps;    /* on the host; NULL for 1e-6 */
  float weight_offset; /* added to each weight */
  int32_t interleaved;
} gk_rope_append_args;

GK_API gk_status gk_rope_append_workspace_size(const gk_rope_append_args* args,
                                               const gk_options* options, size_t* size);
GK_API gk_status gk_rope_append(const gk_rope_append_args* args, const gk_options* options,
                                void* workspace, size_t workspace_size, void* stream);

/* Joins the results of attention over disjoint sets of keys. A part whose lse is minus infinity
 * has no effect. */
typedef struct gk_merge_attention_args {
  size_t struct_size;
  const gk_tensor* outputs; /* [parts, ..., size], with at most five axes: plain floats */
  const gk_tensor* lses;    /* [parts, ...], float32 */
  const gk_tensor* out;     /* [..., size]: any plain float type */
  const gk_tensor* lse;     /* [...], float32, optional */
} gk_merge_attention_args;

GK_API gk_status gk_merge_attention_workspace_size(const gk_merge_attention_args* args,
                                                   const gk_options* options, size_t* size);
GK_API gk_status gk_merge_attention(const gk_merge_attention_args* args, const gk_options* options,
                                    void* workspace, size_t workspace_size, void* stream);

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

#endif /* GEMM_KERNELS_H */
