#include <cuda_runtime.h>
#include <dlfcn.h>

#include <map>
#include <mutex>
#include <string>

#include "core/error.h"
#include "device/guard.h"
#include "ops/gemm/cublaslt/library.h"
#include "ops/gemm/problem.h"

namespace gk::cublaslt {
namespace {

[[noreturn]] void throw_missing(const std::string& file) {
  const char* reason = dlerror();
  throw Error(Fault::unsupported,
              "products of plain float32, float16 and bfloat16 on CUDA need cuBLASLt (" +
                  std::string(reason ? reason : "it did not load") + "); install it, and put " +
                  file + " on the library path");
}

Library open() {
  // By its soname, which also finds the copy that torch has loaded.
  const std::string file = "libcublasLt.so." + std::to_string(CUDART_VERSION / 1000);
  void* handle = dlopen(file.c_str(), RTLD_LAZY | RTLD_LOCAL);
  if (!handle) throw_missing(file);
  const auto find = [&]<class Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(dlsym(handle, name));
    if (!function) throw_missing(file);
  };
  Library opened;
  find(opened.describe, "cublasLtGetStatusString");
  find(opened.create_context, "cublasLtCreate");
  find(opened.create_operation, "cublasLtMatmulDescCreate");
  find(opened.set_operation, "cublasLtMatmulDescSetAttribute");
  find(opened.destroy_operation, "cublasLtMatmulDescDestroy");
  find(opened.create_layout, "cublasLtMatrixLayoutCreate");
  find(opened.set_layout, "cublasLtMatrixLayoutSetAttribute");
  find(opened.destroy_layout, "cublasLtMatrixLayoutDestroy");
  find(opened.create_preference, "cublasLtMatmulPreferenceCreate");
  find(opened.set_preference, "cublasLtMatmulPreferenceSetAttribute");
  find(opened.destroy_preference, "cublasLtMatmulPreferenceDestroy");
  find(opened.suggest, "cublasLtMatmulAlgoGetHeuristic");
  find(opened.matmul, "cublasLtMatmul");
  return opened;
}

}  // namespace

const Library& library() {
  static const Library opened = open();
  return opened;
}

void check(Status status, const char* doing) {
  if (status == kSuccess) return;
  throw Error(Fault::device,
              std::string("cuBLASLt failed while ") + doing + ": " + library().describe(status));
}

Context* context(int device) {
  static std::mutex mutex;
  static std::map<int, Context*> contexts;
  const std::lock_guard lock(mutex);
  if (const auto found = contexts.find(device); found != contexts.end()) return found->second;

  const auto create = library().create_context;
  const cuda::DeviceGuard guard(device);
  // The first call may come while a graph is captured, which would forbid any allocation.
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  cudaThreadExchangeStreamCaptureMode(&mode);
  Context* created = nullptr;
  const Status status = create(&created);
  cudaThreadExchangeStreamCaptureMode(&mode);
  check(status, "starting");
  return contexts[device] = created;
}

}  // namespace gk::cublaslt
