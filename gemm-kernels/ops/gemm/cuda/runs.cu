// A grouped product whose rows name their groups. Only its tile table differs from any other's.
#include "device/groups.cuh"
#include "device/runtime.h"
#include "device/tiling.cuh"
#include "ops/gemm/cuda/widen.h"
#include "ops/gemm/dispatch.h"
#include "ops/gemm/integers.h"
#include "ops/gemm/problem.h"
#include "ptx/grid.cuh"

namespace gk::cuda {
namespace {

struct RunParams {
  Matrix groups;
  int64_t group_count, rows, run_rows;
  TileTable table;

  // -1 for a run that has no valid group, or does not exist.
  GK_DEVICE int group_of(int run) const {
    const int64_t group = run < groups.cols ? load_index(groups, 0, run) : -1;
    return group >= 0 && group < group_count ? group : -1;
  }
};

// Neighbouring runs of one group make one span, which the last of them stands for.
__global__ void __launch_bounds__(kTableThreads) write_table_of_runs(const RunParams p) {
  ptx::admit_successor();
  ptx::wait_for_predecessor();
  SpansFromEnds spans;
  write_tile_table(p.table, p.groups.cols, [&](int run) {
    const int group = p.group_of(run);
    const bool is_last = group != p.group_of(run + 1);
    const RowSpan span = spans.next(is_last ? smaller((run + 1) * p.run_rows, p.rows) : 0);
    return group < 0 ? RowSpan{0, 0} : span;
  });
  __syncthreads();
  for (int entry = threadIdx.x; entry < p.table.capacity; entry += kTableThreads) {
    Band& band = p.table.bands[entry];
    if (band.rows > 0) band.group = p.group_of(band.group);
  }
}

// The plan's table has room for one span a group, and here every run may be a span.
void make_room_for_runs(const RunsProblem& problem, Product& product, Call& call) {
  Schedule& schedule = product.schedule;
  const int64_t tiles =
      problem.groups.cols * ceil_div<int64_t>(problem.run_rows, schedule.table.tile_rows);
  if (tiles <= schedule.table.capacity) return;
  if (tiles * schedule.col_items > kMaxBlocks) {
    throw Error(Fault::unsupported, "row_groups has too many runs for one launch; split the call");
  }
  schedule.table.capacity = tiles;
  schedule.table.bands = static_cast<Band*>(call.take(sizeof(Band) * tiles));
  schedule.items = tiles * schedule.col_items;
}

}  // namespace

void gemm_in_runs(const RunsProblem& problem, Call& call) {
  const Path path = path_of(problem.product, call);
  if (path == Path::widened)
    return gemm_in_runs({widened(problem.product, call), problem.groups, problem.run_rows}, call);
  const Operand &a = problem.product.a, &b = problem.product.b;
  if (path == Path::in_parts) {
    throw Error(Fault::unsupported,
                "row_groups on CUDA takes these integers up to a K of " +
                    std::to_string(longest_int32_sum(a.values.type, b.values.type)) +
                    "; use offsets");
  }
  if (path != Path::tensor_cores) {
    throw Error(Fault::unsupported,
                "row_groups on CUDA needs K above 0, operands that are not float32, and scales "
                "that cover at least 32 elements of K, or all of it for uint8; use offsets");
  }
  Product product = prepare(problem.product, std::nullopt, call);
  make_room_for_runs(problem, product, call);
  launch_kernel(write_table_of_runs, {1, kTableThreads, kRoomForSuccessor},
                RunParams{problem.groups, b.values.batches, a.values.rows, problem.run_rows,
                          product.schedule.table},
                call);
  launch(product, call);
}

}  // namespace gk::cuda
