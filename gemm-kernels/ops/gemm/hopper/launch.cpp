// Turns a planned product into the kernel's argument.
#include "ops/gemm/hopper/launch.h"

#include <algorithm>

#include "core/activation.h"
#include "device/layout.h"
#include "device/runtime.h"
#include "device/tensor_map.h"
#include "ops/gemm/cuda/request.h"
#include "ops/gemm/hopper/group_maps.h"
#include "ops/gemm/hopper/instances.h"
#include "ops/gemm/hopper/params.h"
#include "ops/gemm/integers.h"
#include "ops/gemm/plan/catalog.h"

namespace gk::hopper {
namespace {

using cuda::applies_in_epilogue, cuda::has_whole_pieces, cuda::is_loadable, cuda::operand_map,
    cuda::shared_by_groups;

static_assert(plan::kStageBytesOfK == cuda::kOperandRowBytes);

template <class Shard, class... Rest>
const void* kernel_of(plan::ShardList<Shard, Rest...>, int instance) {
  constexpr int kCount = std::size(Shard::kInstances);
  if constexpr (sizeof...(Rest) > 0) {
    if (instance >= kCount) return kernel_of(plan::ShardList<Rest...>{}, instance - kCount);
  }
  return kernel_in<Shard>(instance);
}

OperandShape shape_of(const Matrix& matrix, int tile_rows, bool halved) {
  const int32_t rows = matrix.rows, box_rows = halved ? tile_rows / 2 : std::min(tile_rows, rows);
  return {rows, box_rows, rows % box_rows, matrix.batches > 1};
}

void describe(const Matrix& matrix, const OperandShape& shape, OperandMaps& maps) {
  const auto map_of = is_packed(matrix.type) ? cuda::codes_map : operand_map;
  maps.whole = map_of(matrix, shape.box_rows);
  if (shape.tail_rows > 0) maps.tail = map_of(matrix, shape.tail_rows);
}

GroupRows rows_of(const Scales& scales, bool is_batched) {
  if (!scales.present()) return {};
  const int size = size_of(scales.type);
  return {static_cast<const char*>(scales.data),
          is_batched ? scales.batch_stride * size : 0,
          uint32_t(scales.row_stride * size),
          uint32_t(scales.col_stride * size),
          smaller(scales.row_shift, 31),
          smaller(scales.col_shift, 31),
          scales.type,
          size};
}

DecodingParams decoding_of(const GemmProblem& problem) {
  const Matrix& codes = problem.b.values;
  DecodingParams decoding = {
      plan::decoding_for(cuda::request_for(problem, std::nullopt, false, {})),
      codes.type,
      1 << smaller(problem.b.scales.col_shift, 7),
      int32_t(codes.rows - 1),
      int32_t(codes.cols - 1),
      rows_of(problem.b.scales, codes.batches > 1),
      rows_of(problem.b_packing.zero_points, codes.batches > 1),
      {}};
  std::ranges::copy(type_row(codes.type).levels, decoding.levels);
  return decoding;
}

bool are_runs(const Scales& scales) {
  return scales.type == DType::f32 && scales.row_shift == 0 && scales.row_stride == 1 &&
         scales.first_row == 0 && scales.row_step == 1 &&
         reinterpret_cast<uintptr_t>(scales.data) % 16 == 0;
}

// Sees each row as whole parts of `width` columns; see `store_slot`.
CUtensorMap out_map(const Matrix& out, int width) {
  const int bytes = size_of(out.type);
  const int padding = bytes == 1 ? 16 : 8, rows = bytes == 4 ? 8 : 16;
  return cuda::tensor_map(out.data, out.type,
                          {{.size = width, .box = width + padding},
                           {.size = out.cols / width, .stride = width},
                           {.size = out.rows, .stride = out.row_stride, .box = rows},
                           {.size = out.batches, .stride = out.batch_stride}},
                          CU_TENSOR_MAP_SWIZZLE_NONE);
}

bool accumulates_in_fp32(const GemmProblem& problem) {
  return problem.c == problem.out && problem.out.type == DType::f32 && problem.beta == 1.0f &&
         problem.activation == Activation::none;
}

EpilogueParams epilogue_of(const cuda::Product& product, const plan::Instance& instance) {
  const GemmProblem& problem = product.problem;
  const bool one_batch = problem.out.batches == 1;
  EpilogueParams epilogue{};
  epilogue.out = shared_by_groups(problem.out, one_batch);
  epilogue.c = shared_by_groups(problem.c, one_batch);
  const bool one_weight = problem.b.values.batches == 1;
  epilogue.bias[0] = shared_by_groups(problem.bias, problem.bias.batches == 1);
  if (applies_in_epilogue(problem.b.scales) || instance.sums_in_integers())
    epilogue.column_scales[0] = shared_by_groups(problem.b.scales, one_weight);
  if (instance.decodes())
    epilogue.column_scales[0] = shared_by_groups(problem.b_packing.global_scales, one_weight);
  if (const auto& gated = product.gated) {
    epilogue.bias[1] = gated->up_bias;
    if (applies_in_epilogue(gated->up.scales)) epilogue.column_scales[1] = gated->up.scales;
    epilogue.out_scales = shared_by_groups(gated->out_scales, one_batch);
    epilogue.gating = gated->gating;
    epilogue.is_swiglu = is_swiglu(gated->gating);
  }
  epilogue.counts_bits = problem.counts_bits;
  epilogue.alpha = problem.alpha;
  epilogue.beta = problem.beta;
  epilogue.activation = problem.activation;
  epilogue.has_column_terms = problem.alpha != 1.0f || epilogue.column_scales[0].present() ||
                              epilogue.bias[0].present() || epilogue.bias[1].present();

  const int splits = product.schedule.splits;
  epilogue.owned_rows =
      ceil_div<int64_t>(std::min<int64_t>(instance.tokens(), problem.out.rows), splits);
  epilogue.owner_factor = ceil_div(1 << 16, epilogue.owned_rows);

  const auto has_vectors = [](const Matrix& matrix) {
    return has_whole_pieces(matrix, 4 * size_of(matrix.type));
  };
  epilogue.vectors = has_vectors(problem.out) &&
                     (!problem.c.present() || (!is_fp8(problem.c.type) && has_vectors(problem.c)));
  // A few short rows are out sooner by plain stores than by a trip through the copy engine.
  epilogue.bulk_rows = !instance.swapped && has_whole_pieces(problem.out, 16);
  // Waiting for `c` would take as long as the products of a short K. Each element is added once, so
  // the result never varies.
  epilogue.adds_to_out = accumulates_in_fp32(problem);
  const bool is_plain = size_of(problem.out.type) == 2 &&
                        (!problem.c.present() ||
                         (instance.adds_in_fragments() && problem.c.type == problem.out.type)) &&
                        problem.activation == Activation::none;
  epilogue.from_fragments =
      (instance.gated || is_plain) && has_whole_pieces(problem.out, instance.swapped ? 4 : 16);
  const bool has_no_terms = !epilogue.has_column_terms &&
                            (!problem.c.present() || epilogue.adds_to_out) &&
                            problem.activation == Activation::none;
  epilogue.sums_are_final = epilogue.bulk_rows && size_of(problem.out.type) == 4 && has_no_terms;
  epilogue.has_out_map = (epilogue.from_fragments || epilogue.sums_are_final) &&
                         epilogue.bulk_rows && problem.out.cols >= instance.width &&
                         is_loadable(problem.out);
  return epilogue;
}

}  // namespace

void launch(const cuda::Product& product, const plan::Plan& plan, const Call& call) {
  const GemmProblem& problem = product.problem;
  const TileTable& table = product.schedule.table;
  const plan::Instance& instance = plan::kCatalog[plan.choice.instance];
  const Pairing pairing = plan.choice.pairing;
  const Matrix& tokens = problem.a.values;

  Params params{};
  params.schedule = product.schedule;
  params.shared = plan.shared;
  params.epilogue = epilogue_of(product, instance);
  if (instance.decodes()) params.decoding = decoding_of(problem);
  if (params.epilogue.has_out_map) params.out_map = out_map(problem.out, instance.width);

  LoadParams& load = params.load;
  load.tokens = shape_of(tokens, instance.tokens(), pairing == Pairing::tokens);
  load.weights =
      shape_of(problem.b.values, instance.weights(), instance.gated || pairing == Pairing::weights);
  describe(tokens, load.tokens, params.token_maps);
  for (int half = 0; half < (instance.gated ? 2 : 1); ++half) {
    const Operand& weights = half ? product.gated->up : problem.b;
    if (instance.transposed) {
      params.weight_maps[half].whole = operand_map(cuda::transposed(weights.values), 64);
      load.weights.tail_rows = 0;
    } else {
      describe(weights.values, load.weights, params.weight_maps[half]);
    }
    if (!applies_in_epilogue(weights.scales))
      load.weight_scales[half] = shared_by_groups(weights.scales, !load.weights.is_batched);
  }
  if (product.series.sizes) {
    write_group_maps(product, params.token_maps.whole, params.weight_maps[0].whole, call);
    load.group_maps = static_cast<const CUtensorMap*>(product.series.maps);
    load.group_map_count = 2 * problem.groups.indices.cols;
    load.tokens.tail_rows = load.weights.tail_rows = 0;
  }
  load.token_scales = shared_by_groups(problem.a.scales, tokens.batches == 1);
  load.token_scales_are_runs = are_runs(load.token_scales);
  // The main loop reads the weights' scales in pairs, so their runs cannot begin early.
  const Scales& runs = load.weight_scales[0];
  load.weight_scales_are_runs = are_runs(runs) && (runs.col_stride | runs.batch_stride) % 4 == 0;
  load.token_run_step = load.token_scales_are_runs ? 4 * (load.token_scales.col_stride % 4) : 0;
  load.k = tokens.cols;
  load.plain_input = product.plain_input;
  load.prefetch_stride = table.bands ? 1
                                     : std::min(table.capacity, table.band_tiles) *
                                           table.tile_rows / instance.tokens();
  load.weights_read_once = plan.weights_read_once;
  load.schedule_is_early = product.schedule_is_early();
  load.prefetch_blocks = load.schedule_is_early ? plan.choice.prefetch_blocks : 0;

  cuda::launch_kernel(kernel_of(plan::Shards{}, plan.choice.instance),
                      {unsigned(plan.blocks()), unsigned(instance.threads()),
                       size_t(plan.shared.total), unsigned(plan.cluster())},
                      &params, call);
}

}  // namespace gk::hopper
