#pragma once

#include <array>
#include <string>

#include "core/error.h"

namespace gk {

inline constexpr int kMaxCluster = 8;
inline constexpr int kReservedSharedBytes = 1024;  // by the driver, for each block

// All that the planner knows of a GPU. The defaults describe an H100 SXM.
struct DeviceFacts {
  bool runs_hopper_kernels = true;  // or else only the portable ones
  bool has_dependent_launch = true;
  int sms = 132;
  int shared_bytes_per_sm = 233472;
  double memory_bytes_per_us = 3.35e6;
  // By cluster size: the SMs that such clusters can fill, since none spans two GPCs.
  std::array<int, kMaxCluster + 1> cluster_sms = {0, 132, 132, 117, 120, 110, 102, 105, 120};
};

inline void require_capability(int device, int major, int minor) {
  if (major >= 8) return;
  throw Error(Fault::unsupported, "cuda:" + std::to_string(device) + " has compute capability " +
                                      std::to_string(major) + "." + std::to_string(minor) +
                                      ", but these kernels need 8.0 or later, such as an A100 or "
                                      "an RTX 30 card");
}

namespace cuda {
// Read once per device.
const DeviceFacts& device_facts(int device);
}  // namespace cuda

}  // namespace gk
