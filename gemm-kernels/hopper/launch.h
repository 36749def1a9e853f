#pragma once

#include "cuda/product.h"

namespace gk::hopper {

// Scales that vary with the weight but not along K wait for the epilogue, where they cost less.
bool applies_in_epilogue(const Scales& weight_scales);

// The product's operands are loadable.
void launch(const cuda::Product& product, const plan::Plan& plan, const Call& call);

}  // namespace gk::hopper
