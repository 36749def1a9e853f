/* An FP8 product and a plain one through the C ABI, each checked against double precision.
 * With EXAMPLE_CUDA defined they run on GPU 0, on a stream that the example creates. */
#include "device.h"

enum { M = 24, N = 256, K = 512, BLOCK = 128 };

/* A new row-major matrix. The view points at `sizes`, which must outlive it. */
static gk_tensor matrix(gk_dtype dtype, const int64_t sizes[2]) {
  const size_t bytes = (size_t)(sizes[0] * sizes[1]) * (dtype == GK_FLOAT32 ? 4 : 1);
  gk_tensor tensor = {.struct_size = sizeof tensor, .rank = 2, .sizes = sizes};
  tensor.data = allocate(bytes);
  tensor.dtype = dtype;
  tensor.device_type = device;
  return tensor;
}

static void quantize(const gk_tensor* x, const gk_operand* out) {
  const gk_quantize_args args = {.struct_size = sizeof args, .x = x, .out = out, .power_of_two = 1};
  size_t size;
  check(gk_quantize_workspace_size(&args, NULL, &size));
  void* workspace = allocate(size);
  check(gk_quantize(&args, NULL, workspace, size, stream));
  release(workspace);
}

/* out = a @ b.T + c, where c may be NULL or `out`. */
static void gemm(const gk_operand* a, const gk_operand* b, const gk_tensor* c,
                 const gk_tensor* out) {
  const gk_gemm_args args = {.struct_size = sizeof args, .a = a, .b = b, .c = c, .out = out};
  size_t size;
  check(gk_gemm_workspace_size(&args, NULL, &size));
  void* workspace = allocate(size);
  check(gk_gemm(&args, NULL, workspace, size, stream));
  release(workspace);
}

static float host_a[M][K], host_b[N][K], host_out[M][N];

static void verify(const char* name, const gk_tensor* out, double multiple) {
  double squared_error = 0, squared_norm = 0;
  copy(host_out, out->data, sizeof host_out);
  for (int m = 0; m < M; ++m) {
    for (int n = 0; n < N; ++n) {
      double want = 0;
      for (int k = 0; k < K; ++k) want += multiple * host_a[m][k] * host_b[n][k];
      squared_error += (host_out[m][n] - want) * (host_out[m][n] - want);
      squared_norm += want * want;
    }
  }
  if (!(squared_error <= 2e-4 * 2e-4 * squared_norm)) fail(name);
  printf("%s on %s: ok\n", name, device == GK_CUDA ? "the GPU" : "the CPU");
}

/* FP8 holds these values exactly, given scales that are powers of two. */
static void fill(float* values, int count) {
  for (int i = 0; i < count; ++i) values[i] = (float)(rand() % 17 - 8) / 4;
}

int main(void) {
  static const int64_t a_sizes[] = {M, K}, b_sizes[] = {N, K}, out_sizes[] = {M, N};
  static const int64_t a_blocks[] = {M, K / BLOCK}, b_blocks[] = {N / BLOCK, K / BLOCK};
  if (gk_abi_version() < GK_ABI_VERSION) fail("the library is older than its header");
  start();

  gk_tensor a = matrix(GK_FLOAT32, a_sizes), b = matrix(GK_FLOAT32, b_sizes);
  gk_tensor out = matrix(GK_FLOAT32, out_sizes);
  fill((float*)host_a, M * K);
  fill((float*)host_b, N * K);
  copy(a.data, host_a, sizeof host_a);
  copy(b.data, host_b, sizeof host_b);

  gk_tensor a_data = matrix(GK_FLOAT8_E4M3, a_sizes), a_scale = matrix(GK_FLOAT32, a_blocks);
  gk_tensor b_data = matrix(GK_FLOAT8_E4M3, b_sizes), b_scale = matrix(GK_FLOAT32, b_blocks);
  const gk_operand fp8_a = {.struct_size = sizeof fp8_a,
                            .data = &a_data,
                            .scale = &a_scale,
                            .block_rows = 1,
                            .block_cols = BLOCK};
  const gk_operand fp8_b = {.struct_size = sizeof fp8_b,
                            .data = &b_data,
                            .scale = &b_scale,
                            .block_rows = BLOCK,
                            .block_cols = BLOCK};
  quantize(&a, &fp8_a);
  quantize(&b, &fp8_b);
  gemm(&fp8_a, &fp8_b, NULL, &out);
  verify("FP8 product", &out, 1);

  const gk_operand plain_a = {.struct_size = sizeof plain_a, .data = &a};
  const gk_operand plain_b = {.struct_size = sizeof plain_b, .data = &b};
  gemm(&plain_a, &plain_b, &out, &out);
  verify("plain product, accumulated", &out, 2);

  gk_tensor* tensors[] = {&a, &b, &out, &a_data, &a_scale, &b_data, &b_scale};
  for (size_t i = 0; i < sizeof tensors / sizeof *tensors; ++i) release(tensors[i]->data);
  return EXIT_SUCCESS;
}
