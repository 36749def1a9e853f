#include <cuda_runtime.h>

#include <map>
#include <mutex>
#include <string>

#include "core/error.h"
#include "device/guard.h"
#include "device/shared_library.h"
#include "ops/gemm/cublaslt/library.h"
#include "ops/gemm/problem.h"

namespace gk::cublaslt {
namespace {

Library open() {
  const cuda::SharedLibrary file("cuBLASLt",
                                 "libcublasLt.so." + std::to_string(CUDART_VERSION / 1000),
                                 "products of plain float32, float16 and bfloat16 on CUDA");
  const auto find = [&]<class Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(file.address_of(name));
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
  const cuda::RelaxedCapture relaxed;
  Context* created = nullptr;
  check(create(&created), "starting");
  return contexts[device] = created;
}

}  // namespace gk::cublaslt
