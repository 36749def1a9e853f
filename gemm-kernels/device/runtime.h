// Error checks and launches for every CUDA kernel.
#pragma once

#include <cuda_runtime.h>

#include "core/call.h"
#include "device/facts.h"

namespace gk::cuda {

// Throws a device fault that says what was being done.
void check(cudaError_t status, const char* doing);

int attribute(cudaDeviceAttr which, int device);

// For the current device, which `device` names.
void allow_all_shared_memory(const void* kernel, int device, bool needs_l1 = false);

cudaLaunchAttribute cluster_of(unsigned blocks);

struct LaunchShape {
  dim3 grid;
  dim3 block;
  size_t shared_bytes = 0;
  unsigned cluster = 1;
  bool needs_l1 = false;  // for its loads in flight, so the SM keeps what shared memory leaves
};

inline bool may_start_early(const Call& call) {
  return call.options.dependent_launch && device_facts(call.device).has_dependent_launch;
}

// Does nothing in a dry run. The kernel may start while its predecessor still runs, so every block
// calls ptx::wait_for_predecessor before it touches global memory or exits.
void launch_kernel(const void* kernel, const LaunchShape& shape, void* params, const Call& call);

template <class Params>
void launch_kernel(void (*kernel)(Params), const LaunchShape& shape, Params params,
                   const Call& call) {
  launch_kernel(reinterpret_cast<const void*>(kernel), shape, &params, call);
}

}  // namespace gk::cuda
