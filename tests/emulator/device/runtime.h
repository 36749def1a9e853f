#pragma once

#define launch_kernel launch_on_a_gpu
#include_next "device/runtime.h"
#undef launch_kernel

#include "machine.h"

namespace gk::cuda {

void require_possible(const LaunchShape& shape, size_t params_bytes);

template <class Params>
void launch_kernel(void (*kernel)(Params), const LaunchShape& shape, Params params,
                   const Call& call) {
  if (call.dry_run) return;
  require_possible(shape, sizeof params);
  emulator::run_grid(shape.grid, shape.block, shape.shared_bytes, [&] { kernel(params); });
}

}  // namespace gk::cuda
