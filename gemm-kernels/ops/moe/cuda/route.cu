// Routing with a warp per token. Lane l holds experts l, l + 32, and so on.
#include "device/collective.cuh"
#include "device/convert.cuh"
#include "device/runtime.h"
#include "device/tiling.cuh"
#include "ops/moe/problem.h"
#include "ptx/grid.cuh"

namespace gk::cuda {
namespace {

using Scoring = RouteProblem::Scoring;

constexpr int kWarps = 4;
constexpr int kMaxExperts = 1024, kMaxTopK = 32;

// Keys order as their values do. Below every number lies NaN, and below that what cannot be chosen.
constexpr uint32_t kExcluded = 0, kNanKey = 1;
constexpr uint32_t kSign = 0x80000000u;

GK_DEVICE uint32_t key_of(float value) {
  const uint32_t bits = __float_as_uint(__fadd_rn(value, 0.0f));  // -0 ties with +0
  const uint32_t key = bits ^ (static_cast<int32_t>(bits) >> 31 | kSign);
  return isnan(value) ? kNanKey : key;
}

GK_DEVICE float value_of(uint32_t key) { return __uint_as_float(key & kSign ? key ^ kSign : ~key); }

struct RouteParams {
  RouteProblem problem;
  int group_size;
  Divisor by_group_size;
  int group_lane_shift;  // log2 of the lanes that share a group
};

GK_DEVICE int expert_at(int i) { return i * 32 + threadIdx.x % 32; }

GK_DEVICE float warp_sum(float value) {
#pragma unroll
  for (int mask = 16; mask > 0; mask /= 2) value += __shfl_xor_sync(kAllLanes, value, mask);
  return value;
}

// Elements as they are stored, so that nothing waits for a load until all are under way.
template <int kPerLane>
struct FetchedRow {
  GK_DEVICE FetchedRow(const Matrix& matrix, int64_t row) : type(matrix.type) {
    if (type == DType::f32) {
      fetch<uint32_t>(matrix, row);
    } else if (matrix.present()) {
      fetch<uint16_t>(matrix, row);
    }
  }

  template <class Bits>
  GK_DEVICE void fetch(const Matrix& matrix, int64_t row) {
    const Bits* next = static_cast<const Bits*>(matrix.data) + matrix.offset(0, row, expert_at(0));
#pragma unroll
    for (int i = 0; i < kPerLane; ++i, next += 32 * matrix.col_stride) {
      if (expert_at(i) < static_cast<int>(matrix.cols)) bits[i] = *next;
    }
  }

  GK_DEVICE void unpack(float (&values)[kPerLane]) const {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i)
      values[i] = __uint_as_float(bits[i] << (type == DType::bf16 ? 16 : 0));
    if (type != DType::f16) return;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) values[i] = __half2float(__ushort_as_half(bits[i]));
  }

  DType type;
  uint32_t bits[kPerLane] = {};
};

// Places past the last expert come in as minus infinity.
template <int kPerLane>
GK_DEVICE void score(Scoring scoring, float (&values)[kPerLane]) {
  if (scoring == Scoring::softmax) {
    float largest = values[0], sum = 0.0f;
#pragma unroll
    for (const float value : values) largest = fmaxf(largest, value);
    largest = value_of(__reduce_max_sync(kAllLanes, key_of(largest)));
#pragma unroll
    for (float& value : values) sum += value = expf(value - largest);
    const float inverse = 1.0f / warp_sum(sum);
#pragma unroll
    for (float& value : values) value *= inverse;
  } else if (scoring == Scoring::sigmoid) {
#pragma unroll
    for (float& value : values) value = __fdividef(1.0f, 1.0f + expf(-value));
  } else if (scoring == Scoring::sqrt_softplus) {
#pragma unroll
    for (float& value : values) value = sqrtf(value > 20.0f ? value : log1pf(expf(value)));
  }
}

struct TopTwo {
  uint32_t first = kExcluded, second = kExcluded;

  GK_DEVICE void add(uint32_t key) {
    second = larger(second, smaller(first, key));
    first = larger(first, key);
  }
};

GK_DEVICE void rate_groups(const RouteParams& p, const uint32_t* keys, uint32_t* merits) {
  const int lane = threadIdx.x % 32, lanes = 1 << p.group_lane_shift;
#pragma unroll 1
  for (int first = 0; first < p.problem.num_groups; first += 32) {
    const int group = first + (lane >> p.group_lane_shift);
    const int size = group < p.problem.num_groups ? p.group_size : 0;
    TopTwo top;
#pragma unroll 2
    for (int i = lane & (lanes - 1); i < size; i += lanes) top.add(keys[group * size + i]);
#pragma unroll 1
    for (int mask = 1; mask < lanes; mask *= 2) {
      const TopTwo other = {__shfl_xor_sync(kAllLanes, top.first, mask),
                            __shfl_xor_sync(kAllLanes, top.second, mask)};
      top.add(other.first);
      top.add(other.second);
    }
    if (size > 0 && (lane & (lanes - 1)) == 0) {
      const bool counts_two = size > 1 && !p.problem.groups_by_max;
      merits[group] = key_of(value_of(top.first) + (counts_two ? value_of(top.second) : 0.0f));
    }
  }
}

template <int kPerLane>
GK_DEVICE void keep_best_groups(const RouteParams& p, uint32_t (&keys)[kPerLane]) {
  __shared__ uint32_t memory[kWarps][2][kPerLane * 32];
  uint32_t* shared_keys = memory[threadIdx.x / 32][0];
  uint32_t* merits = memory[threadIdx.x / 32][1];
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) shared_keys[expert_at(i)] = keys[i];
  __syncwarp();
  rate_groups(p, shared_keys, merits);
  __syncwarp();

  uint32_t* is_kept = shared_keys;
  const int groups = p.problem.num_groups;
#pragma unroll 1
  for (int group = threadIdx.x % 32; group < groups; group += 32) {
    const uint32_t merit = merits[group];
    int better = 0;
#pragma unroll 4
    for (int i = 0; i < groups; ++i)
      better += merits[i] > merit || (merits[i] == merit && i < group);
    is_kept[group] = better < p.problem.top_groups;
  }
  __syncwarp();
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    if (!is_kept[p.by_group_size.quotient(expert_at(i))]) keys[i] = kExcluded;
  }
}

// The best expert, which is then excluded. The lower index wins a tie.
template <int kPerLane>
GK_DEVICE int take_best(uint32_t (&keys)[kPerLane]) {
  uint32_t best = keys[0];
#pragma unroll
  for (const uint32_t key : keys) best = larger(best, key);
  const uint32_t best_of_all = __reduce_max_sync(kAllLanes, best);
  int place = 0;
#pragma unroll
  for (int i = kPerLane - 1; i >= 0; --i) place = keys[i] == best ? i : place;
  const int expert =
      __reduce_min_sync(kAllLanes, best == best_of_all ? expert_at(place) : kMaxExperts);
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) keys[i] = expert_at(i) == expert ? kExcluded : keys[i];
  return expert;
}

template <int kPerLane>
__global__ void __launch_bounds__(kWarps * 32) route_tokens(const RouteParams p) {
  __shared__ float shared_scores[kWarps][kPerLane * 32];
  ptx::admit_successor();
  const RouteProblem& problem = p.problem;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int experts = problem.logits.cols, top_k = problem.ids.cols;
  const int64_t token = int64_t{blockIdx.x} * kWarps + warp;
  ptx::wait_for_predecessor();
  if (token >= problem.logits.rows) return;

  const FetchedRow<kPerLane> logits(problem.logits, token), bias(problem.bias, 0);
  float scores[kPerLane], biases[kPerLane];
  logits.unpack(scores);
  bias.unpack(biases);
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) scores[i] = expert_at(i) < experts ? scores[i] : -INFINITY;
  score(problem.scoring, scores);
  uint32_t keys[kPerLane];
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    shared_scores[warp][expert_at(i)] = scores[i];
    const uint32_t key = key_of(__fadd_rn(scores[i], biases[i]));
    keys[i] = expert_at(i) < experts ? key : kExcluded;
  }
  if (problem.top_groups < problem.num_groups) keep_best_groups(p, keys);

  int chosen = 0;
#pragma unroll 1
  for (int slot = 0; slot < top_k; ++slot) {
    const int expert = take_best(keys);
    if (slot == lane) chosen = expert;
  }
  __syncwarp();
  float weight = lane < top_k ? shared_scores[warp][chosen] : 0.0f;
  const float divisor = problem.normalize ? warp_sum(weight) + 1e-20f : 1.0f;
  if (lane >= top_k) return;
  static_cast<int32_t*>(problem.ids.data)[problem.ids.offset(0, token, lane)] = chosen;
  static_cast<float*>(problem.weights.data)[problem.weights.offset(0, token, lane)] =
      weight / divisor * problem.scale;
}

}  // namespace

void route(const RouteProblem& problem, Call& call) {
  const int64_t experts = problem.logits.cols;
  if (experts > kMaxExperts || problem.ids.cols > kMaxTopK) {
    throw Error(Fault::unsupported, "route on CUDA takes up to 1024 experts and a top_k of 32");
  }
  const int group_size = experts / problem.num_groups;
  int group_lane_shift = 0;
  while (problem.num_groups << (group_lane_shift + 1) <= 32) ++group_lane_shift;
  const auto kernel = experts <= 32    ? route_tokens<1>
                      : experts <= 64  ? route_tokens<2>
                      : experts <= 128 ? route_tokens<4>
                      : experts <= 256 ? route_tokens<8>
                      : experts <= 512 ? route_tokens<16>
                                       : route_tokens<32>;
  launch_kernel(kernel, {Tiling(problem.logits, kWarps, kMaxExperts).blocks(), kWarps * 32},
                RouteParams{problem, group_size, Divisor(group_size), group_lane_shift}, call);
}

}  // namespace gk::cuda
