// Reduces a product to what the planners need. Host code, with no call into CUDA.
#pragma once

#include "ops/gemm/cuda/product.h"
#include "ops/gemm/plan/request.h"

namespace gk::cuda {

// Kernels count rows, and bytes of K, in 32 bits, with room for a last partial tile.
inline constexpr int64_t kLargestAxis = (int64_t{1} << 31) - (1 << 16);

// Whether scales change within a stage's 128 of K.
inline bool is_fine(const Scales& scales) { return scales.present() && scales.col_shift < 7; }

// Throws if an axis is too long.
plan::Request request_for(const GemmProblem& problem, const std::optional<GatedHalf>& gated,
                          bool transposed, const Options& options);

}  // namespace gk::cuda
