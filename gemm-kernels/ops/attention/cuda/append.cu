#include "device/runtime.h"
#include "device/tiling.cuh"
#include "ops/attention/cuda/heads.cuh"
#include "ptx/grid.cuh"

namespace gk::cuda {
namespace {

constexpr int kWarps = 4;

struct AppendParams : AppendProblem {
  Tiling tiling;
};

GK_DEVICE void append_head(const Tokens& given, const Cache& cache, Place at, int64_t slot) {
  const Matrix from = given.head_of(at.batch, at.row), to = cache.values.head_of(slot, at.row);
  const float scale = element_or(cache.scales, at.row, 1.0f);
  for (int64_t col = threadIdx.x % 32; col < from.cols; col += 32)
    set_element(to, col, cache.stored(element(from, col), scale));
}

// A warp takes one head of one token.
__global__ void __launch_bounds__(kWarps * 32, 1) append_heads(const AppendParams p) {
  ptx::admit_successor();
  const Place at = p.tiling.place(blockIdx.x, threadIdx.x / 32, 0);
  ptx::wait_for_predecessor();
  if (at.row >= p.k.heads()) return;
  const auto [sequence, position] = p.sequences.standing_of(at.batch);
  const int64_t slot = p.sequences.slot_of(sequence, position);
  if (slot < 0) return;
  append_head(p.k, p.k_cache, at, slot);
  if (p.v.present()) append_head(p.v, p.v_cache, at, slot);
}

}  // namespace

void append_kv(const AppendProblem& problem, Call& call) {
  const Tiling tiling(problem.k.count(), problem.k.heads(), 1, kWarps, 1);
  launch_kernel(append_heads, {tiling.blocks(), kWarps * 32}, AppendParams{problem, tiling}, call);
}

}  // namespace gk::cuda
