/* Memory and errors for the examples: on the CPU, or with EXAMPLE_CUDA defined on GPU 0, on a
 * stream of their own. */
#ifndef EXAMPLE_DEVICE_H
#define EXAMPLE_DEVICE_H

#include <gemm_kernels.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void* stream = NULL;

static void fail(const char* message) {
  fprintf(stderr, "error: %s\n", message);
  exit(EXIT_FAILURE);
}

static void check(gk_status status) {
  if (status != GK_OK) fail(gk_last_error());
}

#ifdef EXAMPLE_CUDA
#include <cuda_runtime_api.h>

static const gk_device_type device = GK_CUDA;

static void check_cuda(cudaError_t status) {
  if (status != cudaSuccess) fail(cudaGetErrorString(status));
}

static void start(void) {
  cudaStream_t created;
  check_cuda(cudaStreamCreateWithFlags(&created, cudaStreamNonBlocking));
  stream = created;
}

static void* allocate(size_t bytes) {
  void* memory = NULL;
  check_cuda(cudaMallocAsync(&memory, bytes + 1, stream));
  return memory;
}

static void release(void* memory) { check_cuda(cudaFreeAsync(memory, stream)); }

static void copy(void* to, const void* from, size_t bytes) {
  check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream));
  check_cuda(cudaStreamSynchronize(stream));
}
#else
static const gk_device_type device = GK_CPU;

static void start(void) {}

static void* allocate(size_t bytes) {
  void* memory = malloc(bytes + 1);
  if (memory == NULL) fail("out of memory");
  return memory;
}

static void release(void* memory) { free(memory); }

static void copy(void* to, const void* from, size_t bytes) { memcpy(to, from, bytes); }
#endif

#endif /* EXAMPLE_DEVICE_H */
