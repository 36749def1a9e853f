// Picks the indexer's kernel.
#include "device/copy.h"
#include "device/layout.h"
#include "device/runtime.h"
#include "ops/indexer/cuda/kernels.h"

namespace gk::cuda {
namespace indexer {
namespace {

constexpr int64_t kMostCount =
    1 << 30;  // of keys, pages and queries, which those kernels count in ints

// A cache is too large to copy, so it must lie well as it is.
bool suits_tensor_cores(const IndexerProblem& p) {
  const int64_t heads = p.q.rows, size = p.q.cols;
  return heads > 0 && heads <= kMostHeads && size > 0 && size <= kKeyBytes && size % 16 == 0 &&
         larger(larger(p.capacity, p.keys.batches), p.out.rows) <= kMostCount &&
         (!p.page_table.present() || has_aligned_rows(p.keys, 16));
}

Params params_for(const IndexerProblem& problem, const Kernel& kernel) {
  Params p{};
  p.problem = problem;
  p.head_rows = round_up<int>(problem.q.rows, kernel.head_step);
  const int most_queries = smaller(kernel.most_rows / p.head_rows, kMostGroupQueries);
  p.sequence_groups = ceil_div<int>(problem.queries, most_queries);
  p.group_queries = ceil_div<int>(problem.queries, p.sequence_groups);
  p.groups = problem.sequences * p.sequence_groups;
  p.by_sequence_groups = Divisor(p.sequence_groups);
  p.by_head_rows = Divisor(p.head_rows);
  p.by_page_size = Divisor(problem.keys.rows);
  const int rows = p.group_queries * p.head_rows;
  p.weights_offset = rows * kernel.row_bytes;
  p.notes_offset = p.weights_offset + rows * sizeof(float);
  return p;
}

void score_on_tensor_cores(IndexerProblem problem, Call& call) {
  for (Matrix* matrix : {&problem.q, &problem.keys}) {
    if (!has_aligned_rows(*matrix, 16)) *matrix = packed_copy(*matrix, call);
  }
  const DeviceFacts& facts = device_facts(call.device);
  const Kernel kernel =
      facts.runs_hopper_kernels ? warpgroup_kernel(problem.q.rows) : warp_kernel();
  const Params p = params_for(problem, kernel);
  // Two blocks need not share an SM, so under a limit each counts as a whole one.
  const int limit = call.options.max_sms;
  const unsigned blocks = limit > 0 && limit < facts.sms ? limit : facts.sms * kernel.blocks_per_sm;
  launch_kernel(kernel.function, {blocks, kThreads, p.notes_offset + sizeof(Notes), 1, true}, p,
                call);
}

}  // namespace
}  // namespace indexer

void indexer_logits(const IndexerProblem& problem, Call& call) {
  if (problem.fill_unused) indexer::fill_unused(problem, call);
  if (problem.capacity == 0) return;
  if (indexer::suits_tensor_cores(problem)) return indexer::score_on_tensor_cores(problem, call);
  indexer::score_each(problem, call);
}

}  // namespace gk::cuda
