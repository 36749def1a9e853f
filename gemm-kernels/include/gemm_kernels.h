/* The C interface of gemm-kernels: kernels for low-precision models.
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

#include "gemm_kernels/attention.h"
#include "gemm_kernels/base.h"
#include "gemm_kernels/gemm.h"
#include "gemm_kernels/indexer.h"
#include "gemm_kernels/libraries.h"
#include "gemm_kernels/mamba.h"
#include "gemm_kernels/mhc.h"
#include "gemm_kernels/moe.h"
#include "gemm_kernels/quantize.h"
#include "gemm_kernels/sampling.h"
#include "gemm_kernels/sparse.h"
#include "gemm_kernels/tensor.h"

#endif /* GEMM_KERNELS_H */
