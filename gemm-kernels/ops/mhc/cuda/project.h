// The one pass over the streams that gives both the norm and the product with `fn`.
#pragma once

#include "ops/mhc/problem.h"

namespace gk::cuda {

// `[panels, T, 25]`: each token's squares, then its 24 products, over one panel of columns. Panels
// depend on D alone, so a token's bits do not depend on the other tokens.
struct PanelSums {
  float* values;
  int64_t panels;
};

PanelSums project(const Matrix& streams, const Matrix& fn, Call& call);

}  // namespace gk::cuda
