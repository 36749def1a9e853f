/* cuDNN, cuSOLVER, cuFFT and cuRAND behind our views, streams, workspace and errors.
 *
 * These calls run on CUDA only. Each opens its library at first use, in the query too, and returns
 * GK_UNSUPPORTED without it. The floats of a call have one type. A tensor that is not laid out as
 * the library wants is copied through the workspace. */
#ifndef GEMM_KERNELS_LIBRARIES_H
#define GEMM_KERNELS_LIBRARIES_H

#include "base.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef int32_t gk_convolution_result;
enum {
  GK_CONVOLUTION_Y = 0,
  GK_CONVOLUTION_X = 1, /* y is then a gradient, and so is the result; likewise in the next */
  GK_CONVOLUTION_WEIGHT = 2
};

/* Writes one of x, weight and y from the other two. There are 1 to 3 spatial axes. */
typedef struct gk_convolve_args {
  size_t struct_size;
  const gk_tensor* x;      /* [N, C, ...] */
  const gk_tensor* weight; /* [K, C / groups, ...] */
  const gk_tensor* y;      /* [N, K, ...] */
  const gk_tensor* bias;   /* [K], optional, where y is written */
  const int64_t* stride;   /* on the host, for each spatial axis, like the next two; NULL for 1 */
  const int64_t* padding;  /* NULL for 0 */
  const int64_t* dilation; /* NULL for 1 */
  int64_t groups;          /* 0 for 1 */
  gk_convolution_result result;
  int32_t allow_tf32;
} gk_convolve_args;

GK_API gk_status gk_convolve_workspace_size(const gk_convolve_args* args, const gk_options* options,
                                            size_t* size);
GK_API gk_status gk_convolve(const gk_convolve_args* args, const gk_options* options,
                             void* workspace, size_t workspace_size, void* stream);

typedef int32_t gk_pooling;
enum { GK_POOL_MAX = 0, GK_POOL_AVERAGE = 1, GK_POOL_AVERAGE_WITHOUT_PADDING = 2 };

typedef struct gk_pool_args {
  size_t struct_size;
  const gk_tensor* x; /* [N, C, ...], with 1 to 3 spatial axes */
  const gk_tensor* out;
  const int64_t* window;  /* on the host, for each spatial axis, like the next two */
  const int64_t* stride;  /* NULL for the window */
  const int64_t* padding; /* at most half of the window; NULL for 0 */
  gk_pooling pooling;
  int32_t reserved;
} gk_pool_args;

GK_API gk_status gk_pool_workspace_size(const gk_pool_args* args, const gk_options* options,
                                        size_t* size);
GK_API gk_status gk_pool(const gk_pool_args* args, const gk_options* options, void* workspace,
                         size_t workspace_size, void* stream);

/* From here to gk_eigh, matrices are float32 or float64, and have the same leading axes. A `status`
 * is int32 with those axes: 0, or LAPACK's `info` for a matrix that failed. */
typedef int32_t gk_factorization;
enum { GK_CHOLESKY = 1, GK_LU = 2, GK_QR = 3 };

/* potrf, getrf or geqrf. */
typedef struct gk_factorize_args {
  size_t struct_size;
  gk_factorization kind;
  int32_t upper;            /* Cholesky reads and writes that triangle, and clears the other */
  const gk_tensor* a;       /* [..., M, N]; square for Cholesky */
  const gk_tensor* factors; /* a's sizes; may be the same view */
  const gk_tensor* pivots;  /* for LU: [..., min(M, N)], int32, counted from 1 */
  const gk_tensor* tau;     /* for QR: [..., min(M, N)] */
  const gk_tensor* status;  /* optional for QR, which cannot fail */
} gk_factorize_args;

GK_API gk_status gk_factorize_workspace_size(const gk_factorize_args* args,
                                             const gk_options* options, size_t* size);
GK_API gk_status gk_factorize(const gk_factorize_args* args, const gk_options* options,
                              void* workspace, size_t workspace_size, void* stream);

/* potrs and getrs, which solve a @ out = b, or ormqr, for out = Q @ b. */
typedef struct gk_apply_factors_args {
  size_t struct_size;
  gk_factorization kind;
  int32_t upper;
  const gk_tensor* factors; /* [..., M, N]; square unless for QR */
  const gk_tensor* pivots;  /* clamped to 1 to M */
  const gk_tensor* tau;     /* [..., min(M, N) or fewer] */
  const gk_tensor* b;       /* [..., M, P] */
  const gk_tensor* out;     /* b's sizes; may be the same view */
  int32_t transpose;        /* of a or Q */
  int32_t from_the_right;   /* out @ a = b, or out = b @ Q, where b is [..., P, M] */
} gk_apply_factors_args;

GK_API gk_status gk_apply_factors_workspace_size(const gk_apply_factors_args* args,
                                                 const gk_options* options, size_t* size);
GK_API gk_status gk_apply_factors(const gk_apply_factors_args* args, const gk_options* options,
                                  void* workspace, size_t workspace_size, void* stream);

/* gesvd, or gesvdj for a stack of small matrices: a = u @ diag(values) @ vh. */
typedef struct gk_svd_args {
  size_t struct_size;
  const gk_tensor* a;      /* [..., M, N] */
  const gk_tensor* values; /* [..., K], with K = min(M, N); descending */
  const gk_tensor* u;      /* [..., M, K] or [..., M, M]; optional, together with the next */
  const gk_tensor* vh;     /* [..., K, N] or [..., N, N] */
  const gk_tensor* status;
} gk_svd_args;

GK_API gk_status gk_svd_workspace_size(const gk_svd_args* args, const gk_options* options,
                                       size_t* size);
GK_API gk_status gk_svd(const gk_svd_args* args, const gk_options* options, void* workspace,
                        size_t workspace_size, void* stream);

/* syevd: a = vectors @ diag(values) @ transposed vectors. */
typedef struct gk_eigh_args {
  size_t struct_size;
  const gk_tensor* a;       /* [..., N, N], of which one triangle is read */
  const gk_tensor* values;  /* [..., N]; ascending */
  const gk_tensor* vectors; /* a's sizes, optional; may be the same view */
  const gk_tensor* status;
  int32_t upper;
  int32_t reserved;
} gk_eigh_args;

GK_API gk_status gk_eigh_workspace_size(const gk_eigh_args* args, const gk_options* options,
                                        size_t* size);
GK_API gk_status gk_eigh(const gk_eigh_args* args, const gk_options* options, void* workspace,
                         size_t workspace_size, void* stream);

typedef int32_t gk_transform;
enum { GK_FFT = 0, GK_INVERSE_FFT = 1, GK_FFT_OF_REALS = 2, GK_INVERSE_FFT_TO_REALS = 3 };

/* A complex tensor is float32 or float64 with one more axis, of size 2. Beside N reals along the
 * last axis of the transform stand N / 2 + 1 complex numbers. */
typedef struct gk_fft_args {
  size_t struct_size;
  gk_transform transform;
  int32_t axes; /* how many of the last: 1 to 3 */
  const gk_tensor* x;
  const gk_tensor* out;
  const double* scale; /* on the host: multiplies the plain sums, in either direction; NULL for 1 */
} gk_fft_args;

GK_API gk_status gk_fft_workspace_size(const gk_fft_args* args, const gk_options* options,
                                       size_t* size);
GK_API gk_status gk_fft(const gk_fft_args* args, const gk_options* options, void* workspace,
                        size_t workspace_size, void* stream);

typedef int32_t gk_distribution;
enum { GK_UNIFORM = 0 /* above 0, and up to 1 */, GK_NORMAL = 1 };

/* Fills out, in row-major order, with the seed's Philox sequence from element `offset` on. */
typedef struct gk_random_args {
  size_t struct_size;
  const gk_tensor* out; /* float32, or float16 or bfloat16 rounded from that */
  uint64_t seed;
  uint64_t offset;
  const double* mean; /* on the host, for GK_NORMAL, like the next; NULL for 0 */
  const double* std;  /* NULL for 1 */
  gk_distribution distribution;
  int32_t reserved;
} gk_random_args;

GK_API gk_status gk_random_workspace_size(const gk_random_args* args, const gk_options* options,
                                          size_t* size);
GK_API gk_status gk_random(const gk_random_args* args, const gk_options* options, void* workspace,
                           size_t workspace_size, void* stream);

#ifdef __cplusplus
}
#endif

#endif /* GEMM_KERNELS_LIBRARIES_H */
