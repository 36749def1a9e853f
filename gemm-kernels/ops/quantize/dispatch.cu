// Picks the kernels for `quantize` and `dequantize`.
#include <type_traits>

#include "core/formats.h"
#include "ops/quantize/cuda/decode.h"
#include "ops/quantize/cuda/rescale.cuh"
#include "ops/quantize/cuda/rows.cuh"
#include "ops/quantize/cuda/scaled_rows.cuh"
#include "ops/quantize/cuda/tiles.cuh"
#include "ops/quantize/problem.h"

namespace gk::cuda {
namespace {

constexpr int kSeedThreads = 128;

struct SeedParams {
  Matrix x;
  QuantizeTarget target;
  int64_t scale_cols;
  Tiling tiling;  // of the scales
};

// Gives each block the scale of its first element.
__global__ void __launch_bounds__(kSeedThreads) seed_scales(const SeedParams p) {
  const Place block = p.tiling.place(blockIdx.x, 0, threadIdx.x);
  ptx::wait_for_predecessor();
  if (block.col >= p.scale_cols) return;
  const Scales& scales = p.target.out.scales;
  const Place at = {block.batch, block.row << scales.row_shift, block.col << scales.col_shift};
  const bool exists = at.batch < p.x.batches && p.target.holds(at);
  const float first =
      exists ? load_float(p.x.data, p.x.type, p.x.offset(at.batch, at.row, at.col)) : 0;
  *p.target.scale_of_block(block.batch, block.row, block.col) =
      p.target.scale(magnitude_bits(first));
}

void seed(const Matrix& x, const QuantizeTarget& target, const Call& call) {
  const Scales& scales = target.out.scales;
  const auto blocks = [](int64_t size, int shift) {
    return shift == kWholeAxis ? 1 : ceil_div(size, int64_t{1} << shift);
  };
  const int64_t rows = blocks(x.rows, scales.row_shift), cols = blocks(x.cols, scales.col_shift);
  const int64_t batches = scales.batch_stride == 0 ? smaller<int64_t>(x.batches, 1) : x.batches;
  if (batches == 0 || rows == 0 || cols == 0) return;
  const Tiling tiling(batches, rows, cols, 1, kSeedThreads);
  launch_kernel(seed_scales, {tiling.blocks(), kSeedThreads}, SeedParams{x, target, cols, tiling},
                call);
}

// Calls `use` with the chunks per thread.
template <class Source, class Use>
void with_chunks(const Source& source, bool block_per_row, Use use) {
  if constexpr (Source::kWhole) {
    if (wants_several_chunks(source.matrix, block_per_row)) {
      return use(std::integral_constant<int, 4>{});
    }
  }
  use(std::integral_constant<int, 1>{});
}

template <class Source>
void rescale_source(const Source& source, Rescale how, const Scales& scales, const Matrix& out,
                    const Call& call) {
  with_chunks(source, false, [&](auto chunks) {
    rescale<decltype(chunks)::value>(source, how, scales, out, call);
  });
}

bool rescales_whole_chunks(const Scales& scales, const Matrix& out) {
  return scales.col_shift > 0 && has_whole_chunks(out);
}

void quantize_with_known_scales(const Matrix& x, const Operand& out, const Call& call) {
  with_source(x, rescales_whole_chunks(out.scales, out.values), [&](auto source) {
    rescale_source(source, Rescale::multiply_by_inverse, out.scales, out.values, call);
  });
}

struct FixedScale {
  Scales given;

  GK_DEVICE float operator()(uint32_t amax_bits) const {
    return fixed_scale_for(amax_bits, load_factor(given.data, given.type, 0));
  }
};

void quantize_with_fixed_scale(const QuantizeProblem& problem, const Call& call) {
  const Matrix& values = problem.out.values;
  if (is_fp8(values.type))
    return quantize_with_known_scales(problem.x, {values, problem.fixed_scale}, call);
  with_source(problem.x, has_whole_chunks(values), [&](auto source) {
    scale_rows(source, FixedScale{problem.fixed_scale}, problem.out, call);
  });
}

// A short axis with one scale is also one block, for which there are faster kernels.
Scales with_short_axes_as_blocks(const Operand& out) {
  Scales scales = out.scales;
  if (out.values.batches > 1 && scales.batch_stride == 0) return scales;
  if (out.values.rows == 1) scales.row_shift = 0;
  if (out.values.rows <= kTileSide) scales.row_shift = smaller(scales.row_shift, kTileShift);
  if (out.values.cols <= kTileSide) scales.col_shift = smaller(scales.col_shift, kTileShift);
  return scales;
}

template <class Source>
void quantize_source(const Source& source, QuantizeTarget target, const Call& call) {
  target.out.scales = with_short_axes_as_blocks(target.out);
  const int row_shift = target.out.scales.row_shift, col_shift = target.out.scales.col_shift;
  if (row_shift == 0 && col_shift > 0) {
    with_chunks(source, col_shift == kWholeAxis,
                [&](auto chunks) { quantize_rows<decltype(chunks)::value>(source, target, call); });
  } else if (col_shift > 0 && larger(row_shift, col_shift) <= kTileShift) {
    launch_on_tiles(quantize_tiles<Source>, source, target, call);
  } else {
    seed(source.matrix, target, call);
    if (row_shift > 0) launch_on_tiles(raise_scales<Source>, source, target, call);
    quantize_with_known_scales(source.matrix, target.out, call);
  }
}

}  // namespace

void quantize(const QuantizeProblem& problem, Call& call) {
  const Matrix& x = problem.x;
  const QuantizeTarget target = {problem.out, problem.amax_floor, problem.power_of_two};
  if (x.batches == 0 || x.rows == 0 || x.cols == 0) {  // an empty axis can still have a scale
    if (!problem.fixed_scale.present()) seed(x, target, call);
  } else if (problem.fixed_scale.present()) {
    quantize_with_fixed_scale(problem, call);
  } else {
    with_source(x, has_whole_chunks(problem.out.values),
                [&](auto source) { quantize_source(source, target, call); });
  }
}

void dequantize(const DequantizeProblem& problem, Call& call) {
  const auto& [x, scales] = problem.x;
  if (is_integer(x.type) || is_packed(x.type)) {
    decode(problem.x, problem.packing, problem.out, call);
  } else if (is_fp8(x.type) && has_whole_chunks(x) && rescales_whole_chunks(scales, problem.out)) {
    rescale_source(WholeSource<1>{x}, Rescale::multiply, scales, problem.out, call);
  } else {
    rescale_source(StridedSource{x}, Rescale::multiply, scales, problem.out, call);
  }
}

}  // namespace gk::cuda
