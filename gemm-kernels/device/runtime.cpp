#include "device/runtime.h"

#include <set>

#include "core/error.h"
#include "device/guard.h"

namespace gk::cuda {

int attribute(cudaDeviceAttr which, int device) {
  int value;
  check(cudaDeviceGetAttribute(&value, which, device), "reading the device's attributes");
  return value;
}

void allow_all_shared_memory(const void* kernel, int device, bool needs_l1) {
  thread_local std::set<std::pair<const void*, int>> allowed;
  if (allowed.contains({kernel, device})) return;
  cudaFuncAttributes facts;
  check(cudaFuncGetAttributes(&facts, kernel), "loading a kernel");
  const int bytes =
      attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device) - int(facts.sharedSizeBytes);
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
        "reserving shared memory");
  // A successor can only start beside this kernel if the SM is already set up for both.
  check(cudaFuncSetAttribute(
            kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
            needs_l1 ? cudaSharedmemCarveoutDefault : cudaSharedmemCarveoutMaxShared),
        "reserving shared memory");
  allowed.insert({kernel, device});
}

cudaLaunchAttribute cluster_of(unsigned blocks) {
  cudaLaunchAttribute cluster{};
  cluster.id = cudaLaunchAttributeClusterDimension;
  cluster.val.clusterDim = {blocks, 1, 1};
  return cluster;
}

void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the caller's next launch would report it again
  throw Error(Fault::device,
              std::string("CUDA failed while ") + doing + ": " + cudaGetErrorString(status));
}

DeviceGuard::DeviceGuard(int device) : device_(device) {
  check(cudaGetDevice(&previous_), "asking for the current device");
  // Even if it is current: on a new thread this also binds its context, which the driver API needs.
  check(cudaSetDevice(device), "selecting the device");
}

DeviceGuard::~DeviceGuard() {
  if (previous_ != device_) cudaSetDevice(previous_);
}

void launch_kernel(const void* kernel, const LaunchShape& shape, void* params, const Call& call) {
  device_facts(call.device);  // refuses a GPU in the dry run too
  if (call.dry_run) return;
  if (shape.shared_bytes > 0) allow_all_shared_memory(kernel, call.device, shape.needs_l1);
  cudaLaunchAttribute attributes[2] = {{}, cluster_of(shape.cluster)};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = true;
  const unsigned first = may_start_early(call) ? 0 : 1;
  const cudaLaunchConfig_t config{shape.grid,         shape.block,
                                  shape.shared_bytes, static_cast<cudaStream_t>(call.stream),
                                  attributes + first, (shape.cluster > 1 ? 2 : 1) - first};
  check(cudaLaunchKernelExC(&config, kernel, &params), "launching a kernel");
}

}  // namespace gk::cuda
