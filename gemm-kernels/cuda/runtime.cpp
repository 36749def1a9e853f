#include "cuda/runtime.h"

#include <cstdlib>
#include <map>
#include <mutex>
#include <set>
#include <string_view>

#include "core/error.h"
#include "cuda/backend.h"
#include "hopper/instances.h"
#include "portable/instances.h"

namespace gk::cuda {
namespace {

int attribute(cudaDeviceAttr which, int device) {
  int value;
  check(cudaDeviceGetAttribute(&value, which, device), "reading the device's attributes");
  return value;
}

// For the current device, which `device` names.
void allow_all_shared_memory(const void* kernel, int device, bool needs_l1 = false) {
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

bool portable_is_forced() {
  const char* value = std::getenv("GEMM_KERNELS_PORTABLE");
  const std::string_view text = value ? value : "";
  if (text.empty() || text == "0" || text == "1") return text == "1";
  throw Error(Fault::invalid_value,
              "GEMM_KERNELS_PORTABLE is '" + std::string(text) + "', but must be 0 or 1");
}

// Ten times the capability for which the code that the current device runs was written.
int compiled_capability(int device, int major, int minor) {
  cudaFuncAttributes facts;
  const cudaError_t status = cudaFuncGetAttributes(&facts, portable::kernel_of(0));
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction) {
    cudaGetLastError();
    const std::string capability = std::to_string(major) + "." + std::to_string(minor);
    throw Error(
        Fault::unsupported,
        "cuda:" + std::to_string(device) + " has compute capability " + capability +
            ", which this build leaves out; build with GEMM_KERNELS_CAPABILITIES=" + capability);
  }
  check(status, "loading a kernel");
  return facts.ptxVersion;
}

plan::DeviceFacts read_facts(int device) {
  const int major = attribute(cudaDevAttrComputeCapabilityMajor, device);
  const int minor = attribute(cudaDevAttrComputeCapabilityMinor, device);
  plan::require_capability(device, major, minor);
  const DeviceGuard guard(device);
  plan::DeviceFacts facts;
  // Older code on a newer GPU would not wait for its predecessor.
  facts.has_dependent_launch = compiled_capability(device, major, minor) >= 90;
  facts.runs_hopper_kernels = !portable_is_forced() && major == 9 && minor == 0;
  facts.sms = attribute(cudaDevAttrMultiProcessorCount, device);
  facts.shared_bytes_per_sm = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor, device);
  if (!facts.runs_hopper_kernels) return facts;

  // The clock is in kHz, the width in bits, and data moves on both edges.
  facts.memory_bytes_per_us = 2e-3 * attribute(cudaDevAttrMemoryClockRate, device) *
                              attribute(cudaDevAttrGlobalMemoryBusWidth, device) / 8;
  const void* kernel = hopper::kernel_of(0);
  allow_all_shared_memory(kernel, device);
  facts.cluster_sms[1] = facts.sms;
  for (unsigned size = 2; size <= plan::kMaxCluster; ++size) {
    cudaLaunchAttribute cluster = cluster_of(size);
    const size_t over_half_an_sm = facts.shared_bytes_per_sm * 3 / 4;
    const cudaLaunchConfig_t config{dim3(size), dim3(128), over_half_an_sm, nullptr, &cluster, 1};
    int clusters;
    check(cudaOccupancyMaxActiveClusters(&clusters, kernel, &config), "counting clusters");
    facts.cluster_sms[size] = clusters * size;
  }
  return facts;
}

}  // namespace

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

const plan::DeviceFacts& device_facts(int device) {
  static std::mutex mutex;
  static std::map<int, plan::DeviceFacts> known;
  const std::lock_guard lock(mutex);
  const auto found = known.find(device);
  return (found != known.end() ? found : known.emplace(device, read_facts(device)).first)->second;
}

void launch_kernel(const void* kernel, const LaunchShape& shape, void* params, const Call& call) {
  const plan::DeviceFacts& facts = device_facts(call.device);  // refuses a GPU in the dry run too
  if (call.dry_run) return;
  if (shape.shared_bytes > 0) allow_all_shared_memory(kernel, call.device, shape.needs_l1);
  cudaLaunchAttribute attributes[2] = {{}, cluster_of(shape.cluster)};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = true;
  const unsigned first = call.options.dependent_launch && facts.has_dependent_launch ? 0 : 1;
  const cudaLaunchConfig_t config{shape.grid,         shape.block,
                                  shape.shared_bytes, static_cast<cudaStream_t>(call.stream),
                                  attributes + first, (shape.cluster > 1 ? 2 : 1) - first};
  check(cudaLaunchKernelExC(&config, kernel, &params), "launching a kernel");
}

}  // namespace gk::cuda
