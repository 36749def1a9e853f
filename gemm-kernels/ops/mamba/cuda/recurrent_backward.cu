// The gradients of the recurrence. A first sweep keeps the state before each tile. The second goes
// through the tiles from the last, works out a tile's states again, and steps back through them.
#include "ops/mamba/cuda/recurrence.cuh"
#include "ops/mamba/cuda/scans.h"
#include "ops/mamba/cuda/terms.h"
#include "ptx/shared.cuh"

namespace gk::cuda::ssm {
namespace {

constexpr int kTokens = 16, kWarps = kRecurrentThreads / 32;

struct Params : ScanBackward {
  Tiling tiling;
  int64_t tiles, strips;               // of a row's tokens, and of a head's channels
  OwnStates* checkpoints;              // [block, tile, thread]
  Array running_x, running_dt;         // sums over slices
  Terms a_terms, d_terms, bias_terms;  // for each row and channel
  Terms b_terms, c_terms;              // a part for each block of a group
};

struct Shared {
  Staged<kTokens> tile;
  OwnStates before[kTokens][kRecurrentThreads];  // each token
  Staged<kTokens>::ByChannel slope, d_y, d_x, d_dt;
  float of_b_and_c[kWarps][kTokens][2][kSlice];
};

// What a thread carries from the last token to the first.
struct Carried {
  OwnStates d_state, d_rates;
  float d_skip, d_bias;
};

GK_DEVICE void step_back(Shared& s, const OwnStates& rates, int t, bool starts, bool exists,
                         Carried& carried) {
  const int channel = threadIdx.x / kLanes, lane = threadIdx.x % 32;
  const float step = s.tile.step[t][channel], x = s.tile.x[t][channel], d_y = s.d_y[t][channel];
  const OwnStates b = s.tile.own(s.tile.b, t), c = s.tile.own(s.tile.c, t);
  const OwnStates before = s.before[t][threadIdx.x];
  float of_b_and_c[2 * kOwn], d_input = 0, d_step = 0;
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    const float decay = two_to_the(step * rates.values[i]);
    const float kept = starts ? 0.0f : decay * before.values[i];
    const float d_state = fmaf(d_y, c.values[i], carried.d_state.values[i]);
    of_b_and_c[i] = exists ? d_state * step * x : 0.0f;
    of_b_and_c[kOwn + i] = exists ? d_y * fmaf(step * x, b.values[i], kept) : 0.0f;
    d_input = fmaf(d_state, b.values[i], d_input);
    d_step = fmaf(d_state * kept, rates.values[i], d_step);
    carried.d_rates.values[i] = fmaf(d_state * kept, step, carried.d_rates.values[i]);
    carried.d_state.values[i] = starts ? 0.0f : d_state * decay;
  }
  sum_and_deal<16, 4>(of_b_and_c);
  s.of_b_and_c[threadIdx.x / 32][t][lane / 16][lane % kLanes * kOwn + lane / 4 % 4] = of_b_and_c[0];
  d_input = sum_over_lanes(d_input, kLanes);
  d_step = fmaf(d_input, x, sum_over_lanes(d_step, kLanes) * (1.0f / kLog2E));
  if (!exists || lane % kLanes != 0) return;
  const float d_dt = d_step * s.slope[t][channel];
  s.d_x[t][channel] = d_input * step;
  s.d_dt[t][channel] = d_dt;
  carried.d_bias += d_dt;
  carried.d_skip = fmaf(d_y, x, carried.d_skip);
}

GK_DEVICE void write_tile(const Params& p, const Shared& s, const Strip& strip, int64_t token) {
  const ScanInputs& in = p.in;
  const auto patch = strip.of_channels<kTokens>(token, in.tokens);
  patch.each(p.d_x, [&](int, int t, int c, bool exists, int64_t offset) {
    float d_x = s.d_x[t][c];
    if (!exists || !sum_over_slices(p.running_x, strip, in.size, token + t, c, d_x)) return;
    store(p.d_x, offset, fmaf(s.tile.skip[c], s.d_y[t][c], d_x));
  });
  patch.each(p.d_dt, [&](int, int t, int c, bool exists, int64_t offset) {
    float d_dt = s.d_dt[t][c];
    if (!exists || !sum_over_slices(p.running_dt, strip, in.size, token + t, c, d_dt)) return;
    store(p.d_dt, offset, d_dt);
  });
  const auto write = [&](const Terms& terms, int which, int64_t group, int64_t heads) {
    const int64_t part = (strip.head - group * heads) * p.strips + strip.channel / kChannels;
    const int n = threadIdx.x % kSlice;
    for (int t = threadIdx.x / kSlice; t < patch.tokens; t += kRecurrentThreads / kSlice) {
      float sum = 0;
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) sum += s.of_b_and_c[warp][t][which][n];
      if (n < strip.states) terms.at(part, strip.batch, token + t, group, strip.state + n) = sum;
    }
  };
  write(p.b_terms, 0, strip.b_group, in.heads_per_b);
  write(p.c_terms, 1, strip.c_group, in.heads_per_c);
}

__global__ void __launch_bounds__(kRecurrentThreads, 2) scan_back_recurrently(const Params p) {
  Shared& s = ptx::shared_at<Shared>(ptx::dynamic_shared());
  ptx::wait_for_predecessor();
  const ScanInputs& in = p.in;
  const Place at = p.tiling.place(blockIdx.x, 0, 0);
  const int channel = threadIdx.x / kLanes;
  OwnStates* checkpoints = p.checkpoints + blockIdx.x * p.tiles * kRecurrentThreads + threadIdx.x;
  s.tile.load_constants(in, Strip(in, at.batch, at, 0));
  Carried carried = {};

  for (int64_t slice = 0; slice < slices_of(in); ++slice) {
    const Strip strip(in, at.batch, at, slice);
    const OwnStates rates = OwnStates::rates(in, strip);
    OwnStates state = OwnStates::from(strip, in.initial, at.batch);
    carried.d_state = OwnStates::from(strip, p.d_final, at.batch);
    carried.d_rates = {};
    carried.d_skip = 0;
    InFlight<kTokens> next;
    next.fetch(in, p.d_out, strip, 0, in.tokens);
    // Up through the tiles and down again, with the last visited once.
    const int64_t turn = p.tiles - 1;
    const auto tile_of = [&](int64_t visit) { return visit < turn ? visit : 2 * turn - visit; };
    for (int64_t visit = 0; visit <= 2 * turn; ++visit) {
      const int64_t token = tile_of(visit) * kTokens;
      const auto patch = strip.of_channels<kTokens>(token, in.tokens);
      OwnStates& checkpoint = checkpoints[tile_of(visit) * kRecurrentThreads];
      if (visit < turn) checkpoint = state;
      if (visit > turn) state = checkpoint;
      __syncthreads();
      next.stash(in, strip, token, in.tokens, s.tile, [&](int t, int c, float dt) {
        if (visit >= turn) s.slope[t][c] = in.rule.slope(dt);
      });
      patch.stash(p.d_out, next.extra, s.d_y);
      const uint32_t starts = starts_from(in.seq_idx, at.batch, token, in.tokens);
      __syncthreads();
      if (visit < 2 * turn) next.fetch(in, p.d_out, strip, tile_of(visit + 1) * kTokens, in.tokens);
#pragma unroll 4
      for (int t = 0; t < kTokens; ++t) {
        s.before[t][threadIdx.x] = state;
        s.tile.advance(state, rates, t, starts >> t & 1);
      }
      if (visit < turn) continue;
#pragma unroll 2
      for (int t = patch.tokens - 1; t >= 0; --t) {
        step_back(s, rates, t, starts >> t & 1, channel < strip.channels, carried);
      }
      __syncthreads();
      write_tile(p, s, strip, token);
    }
    carried.d_state.to(strip, p.d_initial, at.batch);
    carried.d_rates.to(strip, p.a_terms, at.batch);
  }
  if (threadIdx.x % kLanes != 0 || at.col + channel >= in.channels) return;
  const auto write = [&](const Terms& terms, float value) {
    if (terms.present()) terms.at(0, at.batch, 0, at.row, at.col + channel) = value;
  };
  write(p.d_terms, carried.d_skip);
  write(p.bias_terms, carried.d_bias);
}

}  // namespace

void recurrent_scan_backward(const ScanBackward& problem, Call& call) {
  const ScanInputs& in = problem.in;
  const int64_t strips = ceil_div<int64_t>(in.channels, kChannels);
  const auto over_group = [&](const Array& target, int64_t groups, int64_t heads) {
    return SumOfTerms(target, {in.batch, in.tokens, groups, in.size}, heads * strips, call);
  };
  const Extent by_channel{in.batch, 1, in.heads, in.channels};
  const SumOfTerms a(problem.d_A, {in.batch, in.heads, in.channels, in.size}, 1, call);
  const SumOfTerms d(problem.d_D, by_channel, 1, call),
      bias(problem.d_dt_bias, by_channel, 1, call);
  const SumOfTerms b = over_group(problem.d_B, in.b_groups, in.heads_per_b);
  const SumOfTerms c = over_group(problem.d_C, in.c_groups, in.heads_per_c);
  const SumOfTerms dt(in.decays_by_head ? problem.d_dt : Array(),
                      {in.batch, in.tokens, in.heads, in.channels}, 1, call);
  if (in.batch > 0 && in.heads > 0 && in.channels > 0) {
    const Tiling tiling(in.batch, in.heads, in.channels, 1, kChannels);
    const int64_t tiles = ceil_div<int64_t>(in.tokens, kTokens);
    void* checkpoints = call.take(tiling.blocks() * tiles * kRecurrentThreads * sizeof(OwnStates));
    const auto running = [&] {
      return slices_of(in) > 1 ? take_like_x(in, DType::f32, call) : Array();
    };
    Params p{problem,   tiling,    tiles,   strips,  static_cast<OwnStates*>(checkpoints),
             running(), running(), a.terms, d.terms, bias.terms,
             b.terms,   c.terms};
    if (in.decays_by_head) p.d_dt = dt.terms;
    launch_kernel(scan_back_recurrently, {tiling.blocks(), kRecurrentThreads, sizeof(Shared)}, p,
                  call);
  }
  for (const SumOfTerms* sum : {&a, &d, &bias, &b, &c, &dt}) sum->finish(call);
}

}  // namespace gk::cuda::ssm
