#include <cstdlib>
#include <map>
#include <mutex>
#include <string_view>
#include "device/facts.h"
#include "device/guard.h"
#include "device/runtime.h"

namespace gk::cuda {

namespace {

// Never launched. The runtime tells what code a device runs, and how clusters fit it, by kernel.
__global__ void probe() {}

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
  const cudaError_t status = cudaFuncGetAttributes(&facts, probe);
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

DeviceFacts read_facts(int device) {
  const int major = attribute(cudaDevAttrComputeCapabilityMajor, device);
  const int minor = attribute(cudaDevAttrComputeCapabilityMinor, device);
  require_capability(device, major, minor);
  const DeviceGuard guard(device);
  DeviceFacts facts;
  // Older code on a newer GPU would not wait for its predecessor.
  facts.has_dependent_launch = compiled_capability(device, major, minor) >= 90;
  facts.runs_hopper_kernels = !portable_is_forced() && major == 9 && minor == 0;
  facts.sms = attribute(cudaDevAttrMultiProcessorCount, device);
  facts.shared_bytes_per_sm = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor, device);
  if (!facts.runs_hopper_kernels) return facts;

  // The clock is in kHz, the width in bits, and data moves on both edges.
  facts.memory_bytes_per_us = 2e-3 * attribute(cudaDevAttrMemoryClockRate, device) *
                              attribute(cudaDevAttrGlobalMemoryBusWidth, device) / 8;
  const void* kernel = reinterpret_cast<const void*>(probe);
  allow_all_shared_memory(kernel, device);
  facts.cluster_sms[1] = facts.sms;
  for (unsigned size = 2; size <= kMaxCluster; ++size) {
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

const DeviceFacts& device_facts(int device) {
  static std::mutex mutex;
  static std::map<int, DeviceFacts> known;
  const std::lock_guard lock(mutex);
  const auto found = known.find(device);
  return (found != known.end() ? found : known.emplace(device, read_facts(device)).first)->second;
}

}  // namespace gk::cuda
