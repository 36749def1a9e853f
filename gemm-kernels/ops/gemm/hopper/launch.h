#pragma once

#include "ops/gemm/cuda/product.h"

namespace gk::hopper {

// The product's operands are loadable.
void launch(const cuda::Product& product, const plan::Plan& plan, const Call& call);

}  // namespace gk::hopper
