#include "ops/gemm/decoding/params.h"

#include <algorithm>

#include "device/layout.h"
#include "ops/gemm/cuda/request.h"

namespace gk::decoding {

Params params_of(const GemmProblem& problem, bool is_transposed) {
  const Matrix& codes = problem.b.values;
  const auto rows_of = [&](const Scales& terms) {
    return cuda::ScaleRows::of(cuda::shared_by_groups(terms, codes.batches == 1));
  };
  const plan::Request request = cuda::request_for(problem, std::nullopt, is_transposed, {});
  const DType scale_type = problem.b.scales.type;
  Params params{};
  params.way = plan::decoding_for(request);
  params.codes = codes.type;
  params.scale_type = scale_type;
  params.scale_bytes = problem.b.scales.present() ? size_of(scale_type) : 0;
  params.group_cols = 1 << request.group_shift;
  params.last_row = int32_t(codes.rows - 1);
  params.last_col = int32_t(codes.cols - 1);
  params.shortfall = params.way == plan::Decoding::nvfp4 ? kNvfp4Shortfall
                     : params.way == plan::Decoding::whole && scale_type == DType::bf16
                         ? kWholeShortfall
                         : 1.0f;
  params.scale_factor = scale_type == DType::e8m0   ? 1 << 23
                        : scale_type == DType::bf16 ? 1 << 16
                                                    : 1;
  params.least_scale = scale_type == DType::e8m0   ? bits_of(0x1p-127f)
                       : scale_type == DType::none ? bits_of(1.0f)
                                                   : 0;
  params.nan_scale = scale_type == DType::e8m0 ? 255 : ~0u;
  params.scales = rows_of(problem.b.scales);
  params.zero_points = rows_of(problem.b_packing.zero_points);
  std::ranges::copy(type_row(codes.type).levels, params.levels);
  return params;
}

}  // namespace gk::decoding
