#pragma once

#include "ops/gemm/cuda/product.h"

namespace gk::portable {

// For weights whose columns are stored in another order: a copy of the tokens in that order.
Matrix in_stored_order(const cuda::Product& product, Call& call);

}  // namespace gk::portable
