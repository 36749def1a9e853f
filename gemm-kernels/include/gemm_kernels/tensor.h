/* What runs between the products: elementwise operations, reductions, scans, softmax, norms and
 * indexing. Values follow torch.
 *
 * The float tensors of a call are all float64, or any mix of float32, float16 and bfloat16, which
 * is computed in float32. An `axis` may count from the end, as -1 does. `axes` has bit i set for
 * axis i. A result of each line along `axes` has x's sizes without those axes, or with 1 for each.
 */
#ifndef GEMM_KERNELS_TENSOR_H
#define GEMM_KERNELS_TENSOR_H

#include "base.h"
#include "tensor_table.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef int32_t gk_elementwise_op;
#define GK_OP_CONSTANT(NAME, name, code, types, operands, names) GK_OP_##NAME = code,
enum { GK_ELEMENTWISE_TABLE(GK_OP_CONSTANT) };
#undef GK_OP_CONSTANT

/* A tensor, or a number on the host. Exactly one of the three is set. */
typedef struct gk_value {
  size_t struct_size;
  const gk_tensor* tensor;
  const double* real; /* not beside integer tensors */
  const int64_t* integer;
} gk_value;

/* out = op(a, b, c). The operands are broadcast to out's sizes. Integer tensors share one type. */
typedef struct gk_elementwise_args {
  size_t struct_size;
  gk_elementwise_op op;
  int32_t reserved;
  const gk_tensor* out; /* may be the same view as an operand */
  const gk_value* a;
  const gk_value* b; /* NULL if the operation has no such operand, like the next */
  const gk_value* c;
  const gk_value*
      factor; /* a number: add's and sub's alpha, or addcmul's and addcdiv's value. NULL for 1 */
} gk_elementwise_args;

GK_API gk_status gk_elementwise_workspace_size(const gk_elementwise_args* args,
                                               const gk_options* options, size_t* size);
GK_API gk_status gk_elementwise(const gk_elementwise_args* args, const gk_options* options,
                                void* workspace, size_t workspace_size, void* stream);

typedef int32_t gk_reduction;
enum {
  GK_REDUCE_SUM = 1, /* of integers or bool, this and the next give int64 */
  GK_REDUCE_PROD = 2,
  GK_REDUCE_AMAX = 3,
  GK_REDUCE_AMIN = 4,
  GK_REDUCE_ARGMAX = 5, /* int64: the first such place, with `axes` counted row-major */
  GK_REDUCE_ARGMIN = 6,
  GK_REDUCE_ANY = 7, /* bool, like the next */
  GK_REDUCE_ALL = 8,
  GK_REDUCE_MEAN = 9, /* this and the rest take floats only */
  GK_REDUCE_VAR = 10,
  GK_REDUCE_STD = 11,
  GK_REDUCE_NORM = 12,
  GK_REDUCE_LOGSUMEXP = 13
};

/* Reduces each line along `axes` to one element. */
typedef struct gk_reduce_args {
  size_t struct_size;
  gk_reduction op;
  uint32_t axes;
  const gk_tensor* x;
  const gk_tensor* out;
  const double*
      parameter; /* on the host: VAR's and STD's correction, NULL for 1; NORM's order, NULL for 2 */
} gk_reduce_args;

GK_API gk_status gk_reduce_workspace_size(const gk_reduce_args* args, const gk_options* options,
                                          size_t* size);
GK_API gk_status gk_reduce(const gk_reduce_args* args, const gk_options* options, void* workspace,
                           size_t workspace_size, void* stream);

/* Each element becomes the reduction of those up to it along `axis`. */
typedef struct gk_scan_args {
  size_t struct_size;
  gk_reduction op; /* SUM, PROD, AMAX, AMIN or LOGSUMEXP */
  int32_t axis;
  const gk_tensor* x;
  const gk_tensor* out;     /* x's sizes; may be the same view */
  const gk_tensor* indices; /* int64, optional, for AMAX and AMIN: the last place of each result */
} gk_scan_args;

GK_API gk_status gk_scan_workspace_size(const gk_scan_args* args, const gk_options* options,
                                        size_t* size);
GK_API gk_status gk_scan(const gk_scan_args* args, const gk_options* options, void* workspace,
                         size_t workspace_size, void* stream);

/* out = exp(x) / sum(exp(x)) along `axis`, or the logarithm of that. */
typedef struct gk_softmax_args {
  size_t struct_size;
  const gk_tensor* x;
  const gk_tensor* out; /* x's sizes; may be the same view */
  int32_t axis;
  int32_t logarithm;
} gk_softmax_args;

GK_API gk_status gk_softmax_workspace_size(const gk_softmax_args* args, const gk_options* options,
                                           size_t* size);
GK_API gk_status gk_softmax(const gk_softmax_args* args, const gk_options* options, void* workspace,
                            size_t workspace_size, void* stream);

typedef struct gk_softmax_backward_args {
  size_t struct_size;
  const gk_tensor* y;      /* what gk_softmax wrote */
  const gk_tensor* grad_y; /* y's sizes, like the next */
  const gk_tensor* grad_x; /* written; may be the same view as either */
  int32_t axis;
  int32_t logarithm;
} gk_softmax_backward_args;

GK_API gk_status gk_softmax_backward_workspace_size(const gk_softmax_backward_args* args,
                                                    const gk_options* options, size_t* size);
GK_API gk_status gk_softmax_backward(const gk_softmax_backward_args* args,
                                     const gk_options* options, void* workspace,
                                     size_t workspace_size, void* stream);

/* out = (x - mean) / sqrt(variance + eps) * weight + bias, with the statistics of each line along
 * `axes`. A batch norm takes every axis but the channels'. A group norm views x as
 * [N, groups, C / groups, ...] and takes every axis but the first two. */
typedef struct gk_normalize_args {
  size_t struct_size;
  const gk_tensor* x;
  const gk_tensor* out;    /* x's sizes; may be the same view */
  const gk_tensor* weight; /* optional, like the next: broadcast to x's sizes */
  const gk_tensor* bias;
  const gk_tensor* mean; /* optional, like the next: written for each line, with no correction */
  const gk_tensor* variance;
  const double* eps; /* on the host; NULL for 1e-5 */
  uint32_t axes;
  int32_t rms;   /* the mean counts as 0 */
  int32_t given; /* mean and variance are required, and read: a batch norm in inference */
  int32_t reserved;
} gk_normalize_args;

GK_API gk_status gk_normalize_workspace_size(const gk_normalize_args* args,
                                             const gk_options* options, size_t* size);
GK_API gk_status gk_normalize(const gk_normalize_args* args, const gk_options* options,
                              void* workspace, size_t workspace_size, void* stream);

/* The gradients of gk_normalize, whose fields these are, and so of gk_norm too. Each is optional.
 */
typedef struct gk_normalize_backward_args {
  size_t struct_size;
  const gk_tensor* x;
  const gk_tensor* grad_out; /* x's sizes, like the next */
  const gk_tensor* grad_x;
  const gk_tensor* weight;
  const gk_tensor* grad_weight; /* summed over the axes along which it is broadcast */
  const gk_tensor* grad_bias;   /* likewise; grad_weight's sizes, if there are both */
  const gk_tensor* mean;        /* with the next, only where they were `given` */
  const gk_tensor* variance;
  const double* eps;
  uint32_t axes;
  int32_t rms;
} gk_normalize_backward_args;

GK_API gk_status gk_normalize_backward_workspace_size(const gk_normalize_backward_args* args,
                                                      const gk_options* options, size_t* size);
GK_API gk_status gk_normalize_backward(const gk_normalize_backward_args* args,
                                       const gk_options* options, void* workspace,
                                       size_t workspace_size, void* stream);

/* Slice i of out along `axis` is slice index[i] of x, or zeros if x has no such slice. */
typedef struct gk_index_select_args {
  size_t struct_size;
  const gk_tensor* x;     /* any type that GK_OP_CAST takes */
  const gk_tensor* index; /* [n]: int32 or int64 */
  const gk_tensor* out;   /* x's type and sizes, with n along the axis */
  int32_t axis;
  int32_t reserved;
} gk_index_select_args;

GK_API gk_status gk_index_select_workspace_size(const gk_index_select_args* args,
                                                const gk_options* options, size_t* size);
GK_API gk_status gk_index_select(const gk_index_select_args* args, const gk_options* options,
                                 void* workspace, size_t workspace_size, void* stream);

/* out is x, with slice i of source as its slice index[i]. An index outside out is skipped, and of
 * equal indices the last counts. */
typedef struct gk_index_copy_args {
  size_t struct_size;
  const gk_tensor* x;      /* like out. NULL, or the same view, to change out in place */
  const gk_tensor* index;  /* [n]: int32 or int64 */
  const gk_tensor* source; /* out's type and sizes, with n along the axis */
  const gk_tensor* out;
  int32_t axis;
  int32_t reserved;
} gk_index_copy_args;

GK_API gk_status gk_index_copy_workspace_size(const gk_index_copy_args* args,
                                              const gk_options* options, size_t* size);
GK_API gk_status gk_index_copy(const gk_index_copy_args* args, const gk_options* options,
                               void* workspace, size_t workspace_size, void* stream);

#ifdef __cplusplus
}
#endif

#endif /* GEMM_KERNELS_TENSOR_H */
