// Turns a planned product into the kernel's argument.
#include "ops/gemm/portable/launch.h"

#include "device/copy.h"
#include "device/layout.h"
#include "device/runtime.h"
#include "ops/gemm/portable/instances.h"
#include "ops/gemm/portable/split_k.h"

namespace gk::portable {
namespace {

using cuda::shared_by_groups;

Rows rows_of(const Matrix& matrix) {
  const auto bytes = [&](int64_t elements) {
    return elements * size_of(matrix.type) >> packing_shift(matrix.type);
  };
  return {static_cast<const char*>(matrix.data),
          matrix.batches > 1 ? bytes(matrix.batch_stride) : 0,
          matrix.rows > 1 ? bytes(matrix.row_stride) : 0,
          int32_t(matrix.rows),
          int32_t(bytes(matrix.cols + (1 << packing_shift(matrix.type)) - 1)),
          matrix.type};
}

const void* kernel_of(int index) {
  const plan::PortableInstance& instance = plan::kPortableCatalog[index];
  if (!instance.decodes())
    return instance.streamed ? streamed_kernel_of(index) : tiled_kernel_of(index);
  if (instance.token_type == DType::e4m3) return decoding_kernel_of<DType::e4m3>(index);
  return instance.token_type == DType::bf16 ? decoding_kernel_of<DType::bf16>(index)
                                            : decoding_kernel_of<DType::f16>(index);
}

}  // namespace

void launch(const cuda::Product& product, const plan::PortablePlan& plan, Call& call) {
  const GemmProblem& problem = product.problem;
  const plan::PortableInstance& instance = plan::kPortableCatalog[plan.choice.instance];
  const Matrix &a = problem.a.values, &b = problem.b.values;

  Params params{};
  if (plan.choice.splits > 1)
    params.parts = cuda::take_matrix(DType::f32, plan.choice.splits, a.rows, b.rows, call);
  if (call.dry_run) return;
  if (instance.is_packed()) params.decoding = decoding::params_of(problem, instance.transposed);
  params.gate = problem.row_gate;
  params.schedule = product.schedule;
  params.tokens = rows_of(a);
  params.weights = rows_of(instance.transposed ? cuda::transposed(b) : b);
  params.token_scales = shared_by_groups(problem.a.scales, a.batches == 1);
  const bool scales_wait = instance.operands == plan::PortableOperands::integers ||
                           (!instance.is_packed() && cuda::applies_in_epilogue(problem.b.scales));
  (scales_wait ? params.column_scales : params.weight_scales) =
      shared_by_groups(problem.b.scales, b.batches == 1);
  if (instance.is_packed())
    params.column_scales = shared_by_groups(problem.b_packing.global_scales, b.batches == 1);
  params.token_scale_rows = ScaleRows::of(params.token_scales);
  params.weight_scale_rows = ScaleRows::of(params.weight_scales);
  params.out = shared_by_groups(problem.out, problem.out.batches == 1);
  params.c = shared_by_groups(problem.c, problem.out.batches == 1);
  params.bias = shared_by_groups(problem.bias, problem.bias.batches == 1);
  params.alpha =
      problem.alpha * (instance.decodes() ? params.decoding.shortfall : instance.shortfall());
  params.beta = problem.beta;
  params.activation = problem.activation;
  params.k = a.cols;
  params.counts_bits = problem.counts_bits;
  params.vectors = cuda::has_aligned_rows(problem.out, 4 * size_of(problem.out.type));
  params.weights_read_once = plan.weights_read_once;
  params.schedule_is_early = product.schedule_is_early();
  params.prefetch_slices = params.schedule_is_early ? plan.choice.prefetch : 0;
  params.stagger_cycles = plan.choice.stagger;

  cuda::launch_kernel(kernel_of(plan.choice.instance),
                      {.grid = dim3(plan.schedule.clusters, plan.choice.splits),
                       .block = unsigned(32 * plan.choice.warps),
                       .shared_bytes = size_t(plan.shared_bytes),
                       .needs_l1 = instance.streamed},
                      &params, call);
  if (params.parts.present()) finish_parts(params, call);
}

}  // namespace gk::portable
