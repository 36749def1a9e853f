#include "device/runtime.h"
#include "device/tiling.cuh"
#include "ops/attention/cuda/heads.cuh"
#include "ptx/grid.cuh"

namespace gk::cuda {
namespace {

constexpr int kWarps = 4;

struct MergeParams : MergeProblem {
  Tiling tiling;
};

// A thread takes one element of the result.
__global__ void __launch_bounds__(kWarps * 32, 1) merge_parts(const MergeParams p) {
  ptx::admit_successor();
  const auto [token, head, col] = p.tiling.place(blockIdx.x, threadIdx.x / 32, threadIdx.x % 32);
  ptx::wait_for_predecessor();
  if (head >= p.out.heads()) return;
  const auto lse_of = [&, first = p.lses.offset(token, head)](int64_t part) {
    return static_cast<const float*>(p.lses.first.data)[first + part * p.lse_stride];
  };
  float largest = -INFINITY, total = 0.0f, sum = 0.0f;
  for (int64_t part = 0; part < p.parts; ++part) largest = fmaxf(largest, lse_of(part));
  const Matrix first = p.outputs.head_of(token, head);
  for (int64_t part = 0; part < p.parts; ++part) {
    const float lse = lse_of(part);
    if (lse == -INFINITY) continue;
    const float weight = expf(lse - largest);
    total += weight;
    if (col >= first.cols) continue;
    sum += weight *
           load_float(first.data, first.type, part * p.output_stride + col * first.col_stride);
  }
  set_element(p.out.head_of(token, head), col, total == 0.0f ? 0.0f : sum / total);
  if (p.lse.present()) set_element(p.lse.head_of(token, head), col, largest + logf(total));
}

}  // namespace

void merge_attention(const MergeProblem& problem, Call& call) {
  const Tokens& out = problem.out;
  const Tiling tiling(out.count(), out.heads(), larger<int64_t>(out.size(), 1), kWarps, 32);
  launch_kernel(merge_parts, {tiling.blocks(), kWarps * 32}, MergeParams{problem, tiling}, call);
}

}  // namespace gk::cuda
