#pragma once

#include "ops/gemm/plan/portable_catalog.h"

namespace gk::portable {

const void* streamed_kernel_of(int index);
const void* tiled_kernel_of(int index);

inline const void* kernel_of(int index) {
  return plan::kPortableCatalog[index].streamed ? streamed_kernel_of(index)
                                                : tiled_kernel_of(index);
}

}  // namespace gk::portable
