#include "ops/gemm/cuda/request.h"

#include <algorithm>

#include "core/error.h"
#include "core/formats.h"
#include "device/layout.h"
#include "ops/gemm/integers.h"

namespace gk::cuda {
namespace {

// The longest aligned run of weights, a power of two, that never spans two scales.
int weights_per_scale(const Scales& scales) {
  if (!scales.present() || applies_in_epilogue(scales) || scales.row_shift == kWholeAxis)
    return 128;
  int64_t run = std::max<int64_t>((1 << scales.row_shift) / scales.row_step, 1);
  while (run > 1 && scales.first_row % (run * scales.row_step) >= scales.row_step) run /= 2;
  return int(run);
}

int32_t narrow(int64_t size, const char* what) {
  if (size <= kLargestAxis) return int32_t(size);
  throw Error(Fault::unsupported, std::string(what) + " is " + std::to_string(size) +
                                      ", but CUDA kernels take at most " +
                                      std::to_string(kLargestAxis));
}

bool lie_in_pairs(const Scales& scales) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(scales.data);
  return size_of(scales.type) == 1 && scales.col_stride == 1 &&
         (address | scales.row_stride | scales.batch_stride) % 2 == 0;
}

bool has_long_strides(const auto& view) {
  return std::max(view.row_stride, view.col_stride) > kLargestAxis / size_of(view.type);
}

}  // namespace

plan::Request request_for(const GemmProblem& problem, const std::optional<GatedHalf>& gated,
                          bool transposed, const Options& options) {
  const Matrix &a = problem.a.values, &b = problem.b.values;
  plan::Request request;
  request.m = narrow(a.rows, "the number of rows of a");
  request.n = narrow(b.rows, "the number of rows of b");
  request.k =
      narrow(a.cols * size_of(a.type), "the length of a row of a, in bytes,") / size_of(a.type);
  if (problem.groups.kind == Groups::Kind::along_k) {
    request.k_groups = narrow(problem.groups.indices.cols, "the number of groups");
  } else if (problem.groups.kind != Groups::Kind::none || b.batches > 1) {
    request.groups = narrow(b.batches, "the number of groups");
    request.batched = problem.groups.kind == Groups::Kind::none;
    request.masked = problem.groups.kind != Groups::Kind::offsets;
    const int64_t even = request.masked ? a.rows : ceil_div(a.rows, b.batches);
    request.expected_rows =
        std::min(problem.groups.expected_rows > 0 ? problem.groups.expected_rows : even, a.rows);
  }
  request.max_sms = options.max_sms;
  request.batch_invariant = options.batch_invariant;
  request.transposed = transposed;
  request.has_plain_result = size_of(problem.out.type) == 2 && !problem.c.present() &&
                             problem.activation == Activation::none &&
                             has_whole_pieces(problem.out, 16) && is_loadable(problem.out) &&
                             !has_long_strides(problem.out) && problem.out.cols <= kLargestAxis / 2;
  request.token_type = problem.b_packing.in_fp8 ? DType::e4m3 : a.type;
  request.weight_type = b.type;
  request.fine_scales = is_fine(problem.a.scales) || is_fine(problem.b.scales) ||
                        (is_integer(a.type) && !sums_in_integers(problem));
  request.long_strides = has_long_strides(a) || has_long_strides(problem.a.scales) ||
                         has_long_strides(b) || has_long_strides(problem.b.scales) ||
                         has_long_strides(problem.b_packing.zero_points);
  if (is_packed(b.type)) {
    const Scales& scales = problem.b.scales;
    request.weight_scale_type = scales.type;
    request.group_shift = std::min(transposed ? scales.row_shift : scales.col_shift, 7);
    request.has_zero_points = problem.b_packing.zero_points.present();
    request.has_row_blocks = scales.row_shift != 0 && scales.row_shift != kWholeAxis;
  }
  request.groups_of_16 = is_four_bit(b.type) && problem.b.scales.col_shift == 4;
  request.scales_in_pairs = request.groups_of_16 && lie_in_pairs(problem.b.scales);
  request.weights_per_scale = problem.row_gate.present() ? 1 : weights_per_scale(problem.b.scales);
  if (gated) {
    request.gated = true;
    request.repeated_rows = gated->repeated_rows;
    request.weights_per_scale =
        std::min(request.weights_per_scale, weights_per_scale(gated->up.scales));
    request.needs_swapped = !has_whole_pieces(problem.out, 16) || problem.out.type != a.type;
  }
  return request;
}

}  // namespace gk::cuda
