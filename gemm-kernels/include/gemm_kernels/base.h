/* Types, tensors, options and errors. */
#ifndef GEMM_KERNELS_BASE_H
#define GEMM_KERNELS_BASE_H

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
#define GK_ABI_VERSION 9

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
  GK_PACKED_E4M3 = 20,
  /* For the operations of tensor.h only. */
  GK_FLOAT64 = 21,
  GK_INT16 = 22,
  GK_BOOL = 23 /* a byte: written as 0 or 1, and true unless it is 0 */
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

#ifdef __cplusplus
}
#endif

#endif /* GEMM_KERNELS_BASE_H */
