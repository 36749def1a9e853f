#pragma once

#include "cuda/product.h"

namespace gk::hopper {

// Whether the copy engine can read this operand as it lies.
bool is_loadable(const Matrix& matrix);

// Whether rows can be accessed in aligned pieces of `bytes`, the last piece included.
bool has_whole_pieces(const Matrix& matrix, int bytes);

// Scales that vary with the weight but not along K wait for the epilogue, where they cost less.
bool applies_in_epilogue(const Scales& weight_scales);

// The product's operands are loadable.
void launch(const cuda::Product& product, const Call& call);

}  // namespace gk::hopper
