#pragma once

#include <array>

namespace gk::plan {

inline constexpr int kMaxCluster = 8;
inline constexpr int kReservedSharedBytes = 1024;  // by the driver, for each block

// All that the planner knows of a GPU. The defaults describe an H100 SXM.
struct DeviceFacts {
  int capability = 90;
  int sms = 132;
  int shared_bytes_per_sm = 233472;
  double memory_bytes_per_us = 3.35e6;
  // By cluster size: the SMs that such clusters can fill, since none spans two GPCs.
  std::array<int, kMaxCluster + 1> cluster_sms = {0, 132, 132, 117, 120, 110, 102, 105, 120};
};

}  // namespace gk::plan
