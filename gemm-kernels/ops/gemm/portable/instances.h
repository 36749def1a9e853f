#pragma once

#include "ops/gemm/plan/portable_catalog.h"

namespace gk::portable {

const void* streamed_kernel_of(int index);
const void* tiled_kernel_of(int index);
template <DType kTokenType>
const void* decoding_kernel_of(int index);

}  // namespace gk::portable
