// What a back end needs beside the problem: where to run, how, and with which scratch memory.
#pragma once

#include <cstddef>
#include <string>

#include "core/common.h"

namespace gk {

struct Options {
  bool batch_invariant = false;
  bool dependent_launch = true;
  int max_sms = 0;                    // 0 for all
  const char* forced_plan = nullptr;  // as `Call::report` words it; for tests and tuning
};

// A back end runs each problem twice. The dry run touches no data: it throws whatever the real run
// would refuse, and takes the same scratch memory, which gives the workspace's size.
struct Call {
  static constexpr size_t kAlignment = 256;

  bool on_gpu = false;
  int device = 0;
  void* stream = nullptr;
  Options options;
  bool dry_run = true;
  uintptr_t workspace = 0;  // aligned to kAlignment
  size_t workspace_used = 0;
  std::string* report = nullptr;      // if set, each product appends a line with its plan
  std::string* candidates = nullptr;  // if set, a line for each plan that it could have had

  void* take(size_t bytes) {
    const uintptr_t address = workspace + workspace_used;
    workspace_used += round_up(bytes, kAlignment);
    return reinterpret_cast<void*>(address);
  }
};

}  // namespace gk

// The function of this name in the call's back end. That of the CPU is a reference on one thread,
// whose results are always batch-invariant.
#ifdef CUDA_KERNEL
#define GK_BACKEND(call, name) ((call).on_gpu ? gk::cuda::name : gk::cpu::name)
#else
#define GK_BACKEND(call, name) gk::cpu::name
#endif
