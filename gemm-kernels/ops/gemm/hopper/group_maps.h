#pragma once

#include <cuda.h>

#include "ops/gemm/cuda/product.h"

namespace gk::hopper {

inline constexpr size_t kGroupMapBytes = 2 * sizeof(CUtensorMap);

// Fills the maps and the indices of a product in series, given the maps of its whole operands.
void write_group_maps(const cuda::Product& product, const CUtensorMap& tokens,
                      const CUtensorMap& weights, const Call& call);

}  // namespace gk::hopper
