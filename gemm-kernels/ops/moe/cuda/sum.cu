// The weighted sum of each token's slots. A thread takes one chunk of the output.
#include "device/chunk.cuh"
#include "device/collective.cuh"
#include "device/groups.cuh"
#include "device/runtime.h"
#include "ops/moe/cuda/steps.h"
#include "ptx/grid.cuh"

namespace gk::cuda {
namespace {

constexpr int kMaxThreads = 128;

struct SumParams {
  Matrix results, weights, out;
  const int32_t* positions;
  int top_k;
  bool positions_are_early;
  Tiling tiling;
  const float* scales;
  Matrix bias, ids;
  LoneRows lone_rows;
};

GK_DEVICE void add_biases(const SumParams& p, Place at, Chunk& sum) {
#pragma unroll 1
  for (int choice = 0; choice < p.top_k; ++choice) {
    const int64_t expert = load_index(p.ids, at.row, choice);
    if (expert < 0 || expert >= p.bias.batches) continue;
    const float weight =
        load_factor(p.weights.data, p.weights.type, p.weights.offset(0, at.row, choice));
#pragma unroll
    for (int j = 0; j < kChunk; ++j) {
      if (at.col + j >= p.out.cols) continue;
      const float bias =
          load_factor(p.bias.data, p.bias.type, p.bias.offset(expert, 0, at.col + j));
      sum.values[j] = fmaf(weight, bias, sum.values[j]);
    }
  }
}

// Takes `kBatch` slots at a time, whose positions and weights the first lanes of each warp fetch.
template <int kBytes, int kBatch, bool kWhole>
__global__ void __launch_bounds__(kMaxThreads) sum_rows(const SumParams p) {
  ptx::admit_successor();
  const Place at = p.tiling.place(blockIdx.x, 0, threadIdx.x * kChunk);
  const int lane = threadIdx.x % 32;
  const auto position_of = [&](int choice) {
    if (lane >= kBatch || choice >= p.top_k) return kNowhere;
    if (!p.positions) return p.lone_rows.names_group(choice) ? choice : kNowhere;
    // Past L1, which may hold stale lines until the wait.
    return __ldcg(p.positions + at.row * p.top_k + choice);
  };
  if (!p.positions_are_early) ptx::wait_for_predecessor();
  int position = position_of(lane);
  ptx::wait_for_predecessor();

  Chunk sum = {};
#pragma unroll 1
  for (int first = 0; first < p.top_k; first += kBatch) {
    if (first > 0) position = position_of(first + lane);
    // A slot without an expert adds 0 * 0.
    PackedChunk<kBytes> fetched[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int row = __shfl_sync(kAllLanes, position, i);
      const auto* address = PackedChunk<kBytes>::at(p.results, {0, 0, at.col}, row);
      if (row != kNowhere && at.col < p.out.cols) fetched[i] = *address;
    }
    float own_weight = position == kNowhere
                           ? 0.0f
                           : load_factor(p.weights.data, p.weights.type,
                                         p.weights.offset(0, at.row, first + lane));
    if (kBytes == 4 && p.scales && position != kNowhere) own_weight *= p.scales[position];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float weight = __shfl_sync(kAllLanes, own_weight, i);
      const Chunk result = fetched[i].unpack(p.out.type);
#pragma unroll
      for (int j = 0; j < kChunk; ++j)
        sum.values[j] = fmaf(weight, result.values[j], sum.values[j]);
    }
  }
  if (kBytes == 4 && p.bias.present()) add_biases(p, at, sum);
  const ChunkWriter<kWhole> writer(p.out, at);
  if (kBytes == 4 && p.out.type == DType::f32) return writer.template store_as<4>(sum);
  writer.template store_as<2>(sum);
}

auto kernel_for(const Matrix& out, int top_k) {
  const bool whole = has_whole_chunks(out);
  if (expert_output_type(out.type) == DType::f32)
    return whole ? sum_rows<4, 8, true> : sum_rows<4, 8, false>;
  if (!whole) return sum_rows<2, 8, false>;
  return top_k <= 4   ? sum_rows<2, 4, true>
         : top_k <= 8 ? sum_rows<2, 8, true>
                      : sum_rows<2, 16, true>;
}

}  // namespace

void sum_slots(const MoeProblem& problem, const ExpertOutputs& outputs, const int32_t* positions,
               bool positions_are_early, const Call& call) {
  const Matrix& out = problem.out;
  const int top_k = outputs.rows.present() ? problem.ids.cols : 0;
  const unsigned threads = out.rows * out.cols <= 1 << 16 ? 32 : kMaxThreads;  // to use more SMs
  const Tiling tiling(out, 1, threads * kChunk);
  launch_kernel(kernel_for(out, top_k), {tiling.blocks(), threads},
                SumParams{outputs.rows, problem.weights, out, positions, top_k, positions_are_early,
                          tiling, outputs.scales, outputs.bias, problem.ids, lone_rows_of(problem)},
                call);
}

}  // namespace gk::cuda
