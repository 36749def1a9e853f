// One token of a scan: reads and writes each state once. A team of lanes takes a few channels.
#include "ops/mamba/cuda/elements.cuh"

namespace gk::cuda::ssm {
namespace {

constexpr int kThreads = 128, kChannelsPerTeam = 4;

struct Params : StateUpdate {
  Tiling tiling;
  int team_shift;
};

// What a channel's states share, worked out by one thread.
struct Scalars {
  float exponent;  // of two, to be multiplied by A
  float decay;     // if A is the same for all states
  float input, skip, gate;
};

GK_DEVICE Scalars scalars_of(const ScanInputs& in, int64_t batch, int64_t head, int64_t channel) {
  const auto read = [&](const Array& array) {
    return load_or_zero(array, array.offset(batch, 0, head, channel));
  };
  const float x = read(in.x), dt = read(in.dt), bias = read(in.dt_bias);
  const float skip = read(in.D), z = read(in.z);
  const float rate = load_or_zero(in.A, in.A.offset(0, head, channel));
  const float step = in.rule.step(dt + bias);
  return {step * kLog2E, two_to_the(step * kLog2E * rate), step * x, skip * x,
          in.z.present() ? silu(z) : 1.0f};
}

__global__ void __launch_bounds__(kThreads, 4) update_states(const Params p) {
  __shared__ Scalars scalars[kThreads * kChannelsPerTeam];
  ptx::wait_for_predecessor();
  ptx::admit_successor();
  const ScanInputs& in = p.in;
  const Array& pool = in.initial;
  const Place at = p.tiling.place(blockIdx.x, 0, 0);
  const int64_t batch = at.batch, head = at.row, slot = p.slots.of(batch);
  const int lanes = 1 << p.team_shift, teams = kThreads >> p.team_shift;
  const int team = threadIdx.x >> p.team_shift, lane = threadIdx.x & (lanes - 1);
  const int count = smaller<int64_t>(in.channels - at.col, teams * kChannelsPerTeam);
  if (slot < 0) {
    for (int i = threadIdx.x; i < count; i += kThreads) {
      store(p.out, p.out.offset(batch, 0, head, at.col + i), 0.0f);
    }
    return;
  }

  const int64_t group = head / in.heads_per_b;
  const int64_t first = pool.offset(slot, head, at.col + team);
  int64_t n = lane * kChunk;
  const auto place = [&](int i) { return first + pool.offset(0, 0, i * teams, n); };
  const auto left = [&](int i) { return team + i * teams < count ? in.size - n : 0; };
  Fetched states[kChannelsPerTeam], b, c;
  float sums[kChannelsPerTeam] = {};
  for (bool is_first = true; is_first || n < in.size; is_first = false, n += lanes * kChunk) {
#pragma unroll
    for (int i = 0; i < kChannelsPerTeam; ++i) states[i] = Fetched(pool, place(i), left(i));
    b = Fetched(in.B, in.B.offset(batch, 0, group, n), in.size - n);
    c = Fetched(in.C, in.C.offset(batch, 0, group, n), in.size - n);
    if (is_first) {  // while those loads are under way
      for (int i = threadIdx.x; i < count; i += kThreads) {
        scalars[i] = scalars_of(in, batch, head, at.col + i);
      }
      __syncthreads();
    }
    const Chunk b_values = b.unpack(in.B), c_values = c.unpack(in.C);
#pragma unroll
    for (int i = 0; i < kChannelsPerTeam; ++i) {
      if (left(i) <= 0) continue;
      const Scalars& own = scalars[team + i * teams];
      Chunk state = states[i].unpack(pool);
      if (in.A.strides[3] == 0) {
        state = state.times(own.decay);
      } else {
        const int64_t offset = in.A.offset(0, head, at.col + team + i * teams, n);
        const Chunk rates = load_chunk(in.A, offset, left(i));
#pragma unroll
        for (int j = 0; j < kChunk; ++j) {
          state.values[j] *= two_to_the(own.exponent * rates.values[j]);
        }
      }
#pragma unroll
      for (int j = 0; j < kChunk; ++j) {
        state.values[j] = fmaf(own.input, b_values.values[j], state.values[j]);
        sums[i] = fmaf(state.values[j], c_values.values[j], sums[i]);
      }
      store_chunk(pool, place(i), left(i), state);
    }
  }
#pragma unroll
  for (int i = 0; i < kChannelsPerTeam; ++i) {
    const int index = team + i * teams;
    const float sum = sum_over_lanes(sums[i], lanes);
    if (lane != 0 || index >= count) continue;
    store(p.out, p.out.offset(batch, 0, head, at.col + index),
          (sum + scalars[index].skip) * scalars[index].gate);
  }
}

}  // namespace
}  // namespace gk::cuda::ssm

namespace gk::cuda {

using namespace ssm;

void state_update(const StateUpdate& problem, Call& call) {
  if (!problem.out.present()) return;
  const ScanInputs& in = problem.in;
  int shift = 0;
  while (shift < 5 && kChunk << shift < in.size) ++shift;
  const Tiling tiling(in.batch, in.heads, in.channels, 1, (kThreads >> shift) * kChannelsPerTeam);
  launch_kernel(update_states, {tiling.blocks(), kThreads}, Params{problem, tiling, shift}, call);
}

}  // namespace gk::cuda
