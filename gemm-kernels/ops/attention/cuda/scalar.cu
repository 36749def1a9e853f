// Attention without tensor cores, for caches of any type, strides and head size.
#include "device/collective.cuh"
#include "device/runtime.h"
#include "device/tiling.cuh"
#include "ops/attention/cuda/heads.cuh"
#include "ops/attention/cuda/kernels.h"
#include "ptx/grid.cuh"

namespace gk::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kColsPerLane = 4, kCols = 32 * kColsPerLane;
constexpr int64_t kWarpsPerSm = 32, kFewestKeys = 128, kMostParts = 128;

// With several parts, `out` and `lse` hold them one after the other, as further tokens.
struct PagedParams : PagedAttentionProblem {
  int64_t parts;
  Tiling tiling;
};

template <class Combine>
GK_DEVICE float over_the_warp(float value, Combine combine) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2)
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  return value;
}

GK_DEVICE float logit_of(const Matrix& q, const Matrix& key, float scale, float softcap) {
  float sum = 0.0f;
  for (int64_t col = 0; col < q.cols; ++col) sum += element(q, col) * element(key, col);
  return softcap > 0.0f ? softcap * tanhf(sum * scale / softcap) : sum * scale;
}

// A warp takes `kCols` columns of one head of one token, over one part of its keys. For the logits
// each lane has a key, and for the values some columns.
__global__ void __launch_bounds__(kWarps * 32, 1) attend_to_pages(const PagedParams p) {
  ptx::admit_successor();
  const int lane = threadIdx.x % 32;
  const auto [result, head, first_col] = p.tiling.place(blockIdx.x, threadIdx.x / 32, lane);
  ptx::wait_for_predecessor();
  if (head >= p.q.heads()) return;
  const int64_t part = result / p.q.count(), token = result % p.q.count();
  const int64_t kv_head = p.kv_head(head);
  const auto [sequence, position] = p.sequences.standing_of(token);
  // The real length is shared out here, so that a captured graph stays balanced as it grows.
  const auto [first_seen, end_seen] = p.seen_from(position);
  const int64_t share = round_up<int64_t>(ceil_div(end_seen - first_seen, p.parts), 32);
  const int64_t first = first_seen + part * share, end = smaller(first + share, end_seen);

  const Matrix q = p.q.head_of(token, head);
  const Matrix& values = p.v.values.first;
  const float scale = p.scale * element_or(p.k.scales, kv_head, 1.0f);
  float largest = part == 0 ? element_or(p.sinks, head, -INFINITY) : -INFINITY;
  float total = 1.0f, sums[kColsPerLane] = {};  // the sink's weight
  for (int64_t keys = first; keys < end; keys += 32) {
    const int64_t slot = keys + lane < end ? p.sequences.slot_of(sequence, keys + lane) : -1;
    const float logit =
        slot < 0 ? -INFINITY : logit_of(q, p.k.values.head_of(slot, kv_head), scale, p.softcap);
    const float next =
        fmaxf(largest, over_the_warp(logit, [](float a, float b) { return fmaxf(a, b); }));
    const float base = next == -INFINITY ? 0.0f : next;
    const float correction = expf(largest - base), weight = expf(logit - base);
    largest = next;
    total = total * correction + over_the_warp(weight, [](float a, float b) { return a + b; });
#pragma unroll
    for (float& sum : sums) sum *= correction;

    // An unused slot may hold NaN, so its value is not even read.
    const int64_t own_offset = logit == -INFINITY ? -1 : p.v.values.offset(slot, kv_head);
#pragma unroll 1
    for (int key = 0; key < 32; ++key) {
      const int64_t offset = __shfl_sync(kAllLanes, own_offset, key);
      const float factor = __shfl_sync(kAllLanes, weight, key);
      if (offset < 0) continue;
#pragma unroll
      for (int i = 0; i < kColsPerLane; ++i) {
        const int64_t col = first_col + 32 * i;
        if (col >= values.cols) break;
        sums[i] += factor * load_float(values.data, values.type, offset + col * values.col_stride);
      }
    }
  }

  const float factor = total == 0.0f ? 0.0f : element_or(p.v.scales, kv_head, 1.0f) / total;
  const Matrix out = p.out.head_of(result, head);
#pragma unroll
  for (int i = 0; i < kColsPerLane; ++i) set_element(out, first_col + 32 * i, sums[i] * factor);
  if (p.lse.present()) set_element(p.lse.head_of(result, head), first_col, largest + logf(total));
}

// From the sizes alone, since the lengths are on the device.
int64_t parts_for(const PagedAttentionProblem& p, const Call& call) {
  const int64_t capacity = p.sequences.capacity();
  const int64_t most_keys = p.window > 0 ? smaller(p.window, capacity) : capacity;
  const int64_t to_fill = device_facts(call.device).sms * kWarpsPerSm / (p.q.count() * p.q.heads());
  return larger<int64_t>(smaller(smaller(to_fill, most_keys / kFewestKeys), kMostParts), 1);
}

Tokens take_tokens(int64_t count, int64_t heads, int64_t size, Call& call) {
  void* data = call.take(count * heads * size * sizeof(float));
  return {{data, DType::f32, count, heads, size, heads * size, size, 1}};
}

}  // namespace

void attend_without_tensor_cores(const PagedAttentionProblem& problem, Call& call) {
  const int64_t tokens = problem.q.count(), heads = problem.q.heads(), size = problem.out.size();
  const int64_t parts = parts_for(problem, call);
  const Tiling tiling(parts * tokens, heads, larger<int64_t>(size, 1), kWarps, kCols);
  PagedParams params{problem, parts, tiling};
  if (parts > 1) {
    params.out = take_tokens(parts * tokens, heads, size, call);
    params.lse = take_tokens(parts * tokens, heads, 1, call);
  }
  launch_kernel(attend_to_pages, {tiling.blocks(), kWarps * 32}, params, call);
  if (parts == 1) return;
  merge_attention({parts, params.out, params.lse, tokens * heads * size, tokens * heads,
                   problem.out, problem.lse},
                  call);
}

}  // namespace gk::cuda
