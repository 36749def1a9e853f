#pragma once

#include "ops/gemm/cuda/product.h"

namespace gk::portable {

// The product's operands are loadable.
void launch(const cuda::Product& product, const plan::PortablePlan& plan, Call& call);

}  // namespace gk::portable
