// The one place that chooses how a product runs on CUDA. Operations that are built of products ask
// here, and repeat none of the rules.
#pragma once

#include "ops/gemm/cuda/product.h"
#include "ops/gemm/problem.h"

namespace gk::cuda {

enum class Path {
  epilogue_only,  // there is nothing to sum
  widened,        // packed operands are decoded into copies, and those take a path of their own
  scalar,         // tensor cores cannot apply these scales
  in_parts,       // an int32 sum over all of K could wrap
  two_passes,     // our kernels lack this epilogue
  cublaslt,
  tensor_cores,  // one launch of our own kernels: `prepare`, then `launch`
};

// Of `problem.groups`, nothing here needs the indices' data.
Path path_of(const GemmProblem& problem, const Call& call);

// Whether `prepare` takes this problem with a gated half whose result has these scales. The answer
// ignores the number of rows, which must be few if FP8 operands give a 16-bit result.
bool can_fuse_gate(const GemmProblem& problem, const Scales& out_scales, const Call& call);

// Whether `prepare` takes this problem with its `row_gate`.
bool can_gate_rows(const GemmProblem& problem, const Call& call);

// Has the product norm and quantise its own input, if it can and that pays.
bool quantize_inside(Product& product, const PlainInput& input, const Call& call);

// Whether the product may have `token_sources`.
bool can_gather_tokens(const Product& product);

// Whether a SeriesProblem's product may be one launch. That also needs a plan that
// `takes_group_maps`.
bool can_run_in_series(const GemmProblem& problem, const Call& call);
bool takes_group_maps(const Product& product);

// Chooses the kernel for a problem on Path::tensor_cores, and plans. M and N are positive.
Product prepare(const GemmProblem& problem, const std::optional<GatedHalf>& gated, Call& call);

}  // namespace gk::cuda
