// Dependent launch: a kernel starts beside its predecessor in the stream. No-ops before Hopper.
#pragma once

#include "core/common.h"

namespace gk::ptx {

// Returns once the predecessor has finished and its writes are visible.
GK_DEVICE void wait_for_predecessor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the successor start once a thread of every block has said so. It publishes no writes.
GK_DEVICE void admit_successor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

}  // namespace gk::ptx
