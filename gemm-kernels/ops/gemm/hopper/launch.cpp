// Turns a planned product into the kernel's argument.
#include "ops/gemm/hopper/launch.h"

#include <algorithm>

#include "core/activation.h"
#include "device/layout.h"
#include "device/runtime.h"
#include "device/tensor_map.h"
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
  const auto map_of = [&](int rows) {
    return is_packed(matrix.type)
               ? cuda::codes_map(cuda::bytes_of(matrix), rows, plan::kStageBytesOfK / 2)
               : operand_map(matrix, rows);
  };
  maps.whole = map_of(shape.box_rows);
  if (shape.tail_rows > 0) maps.tail = map_of(shape.tail_rows);
}

// Every second row, or those of one half.
Matrix half_of(Matrix matrix, const RowGate& gate, int half) {
  if (!matrix.present() || !gate.present()) return matrix;
  const int64_t bytes = gate.row_of(0, half) * matrix.row_stride * size_of(matrix.type);
  matrix.data = static_cast<char*>(matrix.data) + (bytes >> packing_shift(matrix.type));
  matrix.rows /= 2;
  matrix.row_stride *= gate.step;
  return matrix;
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

// In the boxes of `LentStage`.
CUtensorMap lent_stage_map(const Matrix& out) {
  return cuda::tensor_map(out.data, out.type,
                          {{.size = out.cols, .box = 64},
                           {.size = 1},
                           {.size = out.rows, .stride = out.row_stride, .box = 16},
                           {.size = out.batches, .stride = out.batch_stride}},
                          CU_TENSOR_MAP_SWIZZLE_128B);
}

bool accumulates_in_fp32(const GemmProblem& problem) {
  return problem.c == problem.out && problem.out.type == DType::f32 && problem.beta == 1.0f &&
         problem.activation == Activation::none;
}

EpilogueParams epilogue_of(const cuda::Product& product, const plan::Instance& instance,
                           float shortfall) {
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
  if (const RowGate& gate = problem.row_gate; gate.present()) {
    for (const int half : {1, 0}) {
      epilogue.bias[half] =
          cuda::transposed(half_of(cuda::transposed(epilogue.bias[0]), gate, half));
      epilogue.column_scales[half] = epilogue.column_scales[0];
      epilogue.column_scales[half].first_row = gate.row_of(0, half);
      epilogue.column_scales[half].row_step = gate.step;
    }
    epilogue.gating = gate.how;
    epilogue.is_swiglu = is_swiglu(gate.how);
  }
  epilogue.counts_bits = problem.counts_bits;
  epilogue.alpha = problem.alpha * shortfall;
  epilogue.beta = problem.beta;
  epilogue.activation = problem.activation;
  epilogue.has_column_terms = epilogue.alpha != 1.0f || epilogue.column_scales[0].present() ||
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
  if (instance.decodes()) {
    epilogue.from_fragments &=
        (is_fp8(instance.token_type) || problem.out.type == instance.token_type) &&
        (!problem.c.present() || has_whole_pieces(problem.c, 4));
    const int columns = instance.weights() >> problem.row_gate.present();
    epilogue.has_out_map = instance.lends_stage() && epilogue.from_fragments && splits == 1 &&
                           columns % 64 == 0 && has_whole_pieces(problem.out, 16) &&
                           is_loadable(problem.out);
  }
  return epilogue;
}

// In stages, and 0 unless the product is as plain as `HeadStart` needs.
int head_start_of(const cuda::Product& product, const plan::Plan& plan, const LoadParams& load) {
  const plan::Instance& instance = plan::kCatalog[plan.choice.instance];
  const Schedule& schedule = product.schedule;
  const TileTable& table = schedule.table;
  const bool is_dense = product.problem.groups.kind == Groups::Kind::none && !schedule.batched;
  const bool has_plain_scales =
      load.has_like_runs() && load.tokens.rows % 4 == 0 &&
      (load.weight_scales[0].type == DType::f32 || !load.weight_scales[0].present());
  const int64_t items_in_whole_bands =
      int64_t{table.capacity - table.capacity % table.band_tiles} * schedule.col_items;
  if (!instance.is_wide() || instance.gated || !is_dense || !has_plain_scales ||
      schedule.clusters > items_in_whole_bands)
    return 0;
  return std::min(plan.shared.stages, schedule.k_blocks / schedule.splits);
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
  if (instance.decodes()) params.decoding = decoding::params_of(problem, instance.transposed);
  params.row_gate = problem.row_gate;
  params.epilogue =
      epilogue_of(product, instance, instance.decodes() ? params.decoding.shortfall : 1.0f);
  if (params.epilogue.has_out_map |= plan.shared.has_parcels) {
    params.out_map = plan.shared.has_parcels ? cuda::corner_map(problem.out)
                     : instance.decodes()    ? lent_stage_map(problem.out)
                                             : out_map(problem.out, instance.width);
  }

  LoadParams& load = params.load;
  load.tokens =
      shape_of(tokens, instance.tokens(), pairing == Pairing::tokens || instance.halves_tiles());
  load.weights = shape_of(half_of(problem.b.values, problem.row_gate, 0), instance.weights(),
                          instance.gated || instance.decodes() || pairing == Pairing::weights);
  describe(tokens, load.tokens, params.token_maps);
  for (int half = 0; half < (instance.gated || problem.row_gate.present() ? 2 : 1); ++half) {
    const Operand& weights = half && instance.gated ? product.gated->up : problem.b;
    if (instance.transposed) {
      const Matrix stored = cuda::transposed(weights.values);
      params.weight_maps[half].whole =
          instance.decodes() ? cuda::codes_map(cuda::bytes_of(stored), instance.stage_cols(),
                                               instance.code_row_bytes())
                             : operand_map(stored, 64);
      load.weights.tail_rows = 0;
    } else {
      describe(half_of(weights.values, problem.row_gate, half), load.weights,
               params.weight_maps[half]);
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
  load.token_scales_are_runs = are_runs(load.token_scales) && !product.token_sources;
  for (const int of_weights : {0, 1}) {
    const Scales& scales = of_weights ? load.weight_scales[0] : load.token_scales;
    load.scale_bytes_along_k[of_weights] = scales.col_stride * size_of(scales.type);
  }
  // The main loop reads the weights' scales in pairs, so their runs cannot begin early.
  const Scales& runs = load.weight_scales[0];
  load.weight_scales_are_runs = are_runs(runs) && (runs.col_stride | runs.batch_stride) % 4 == 0;
  load.token_run_step = load.token_scales_are_runs ? 4 * (load.token_scales.col_stride % 4) : 0;
  load.k = tokens.cols;
  load.plain_input = product.plain_input;
  load.gathered = {product.token_sources, tokens.data, uint32_t(tokens.row_stride)};
  load.prefetch_stride = table.bands ? 1
                                     : std::min(table.capacity, table.band_tiles) *
                                           table.tile_rows / instance.tokens();
  load.weights_read_once = plan.weights_read_once;
  load.schedule_is_early = product.schedule_is_early();
  load.head_start = head_start_of(product, plan, load);
  load.prefetch_blocks =
      load.schedule_is_early && load.head_start == 0 ? plan.choice.prefetch_blocks : 0;

  cuda::launch_kernel(kernel_of(plan::Shards{}, plan.choice.instance),
                      {unsigned(plan.blocks()), unsigned(instance.threads()),
                       size_t(plan.shared.total), unsigned(plan.cluster())},
                      &params, call);
}

}  // namespace gk::hopper
