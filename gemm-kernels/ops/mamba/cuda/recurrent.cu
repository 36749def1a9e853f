// The scan as the recurrence itself.
#include "ops/mamba/cuda/recurrence.cuh"
#include "ops/mamba/cuda/scans.h"

namespace gk::cuda::ssm {
namespace {

constexpr int kTokens = 32;

struct Params : Scan {
  Tiling tiling;
  Array running;
};

__global__ void __launch_bounds__(kRecurrentThreads, 2) scan_recurrently(const Params p) {
  __shared__ Staged<kTokens> tile;
  __shared__ Staged<kTokens>::ByChannel gates, sums;
  ptx::wait_for_predecessor();
  const ScanInputs& in = p.in;
  const Place at = p.tiling.place(blockIdx.x, 0, 0);
  const TokenRange range = p.range(at.batch);
  const int channel = threadIdx.x / kLanes, lane = threadIdx.x % kLanes;
  tile.load_constants(in, Strip(in, range.batch, at, 0));

  for (int64_t slice = 0; slice < slices_of(in); ++slice) {
    const Strip strip(in, range.batch, at, slice);
    const OwnStates rates = OwnStates::rates(in, strip);
    OwnStates state = {};
    if (range.has_initial) state = OwnStates::from(strip, in.initial, range.batch);
    InFlight<kTokens> next;
    next.fetch(in, in.z, strip, range.begin, range.end);
    for (int64_t token = range.begin; token < range.end; token += kTokens) {
      const auto patch = strip.of_channels<kTokens>(token, range.end);
      __syncthreads();
      next.stash(in, strip, token, range.end, tile, [](int, int, float) {});
      if (in.z.present()) patch.stash(in.z, next.extra, gates);
      const uint32_t starts = starts_from(in.seq_idx, range.batch, token, range.end);
      __syncthreads();
      next.fetch(in, in.z, strip, token + kTokens, range.end);
#pragma unroll 1
      for (int first = 0; first < patch.tokens; first += 8) {
        float y[8] = {};
#pragma unroll
        for (int j = 0; j < 8; ++j) {
          tile.advance(state, rates, first + j, starts >> (first + j) & 1);
          const OwnStates c = tile.own(tile.c, first + j);
#pragma unroll
          for (int i = 0; i < kOwn; ++i) y[j] = fmaf(state.values[i], c.values[i], y[j]);
        }
        sum_and_deal<2, 1>(y);
        sums[first + 2 * lane][channel] = y[0];
        sums[first + 2 * lane + 1][channel] = y[1];
      }
      __syncthreads();
      if (!p.out.present()) continue;
      patch.each(p.out, [&](int, int t, int c, bool exists, int64_t offset) {
        float y = sums[t][c];
        if (!exists || !sum_over_slices(p.running, strip, in.size, token + t, c, y)) return;
        y = fmaf(tile.skip[c], tile.x[t][c], y);
        store(p.out, offset, in.z.present() ? y * silu(gates[t][c]) : y);
      });
    }
    state.to(strip, p.final, at.batch);
  }
}

struct GateParams {
  Array z, d_out, d_z, ungated;
  Tiling tiling;
  int64_t channels, cols;
  bool by_token;  // whether neighbouring threads take tokens
};

constexpr int kGateThreads = 256;

__global__ void __launch_bounds__(kGateThreads) pass_gate_backward(const GateParams p) {
  ptx::wait_for_predecessor();
  const Place at = p.tiling.place(blockIdx.x, 0, threadIdx.x);
  if (at.col >= p.cols) return;
  const int64_t token = p.by_token ? at.col : at.row, index = p.by_token ? at.row : at.col;
  const int64_t head = index / p.channels, channel = index - head * p.channels;
  const auto place = [&](const Array& a) { return a.offset(at.batch, token, head, channel); };
  const float z = load(p.z, place(p.z)), d_out = load(p.d_out, place(p.d_out));
  store(p.d_z, place(p.d_z), d_out * load(p.ungated, place(p.ungated)) * silu_slope(z));
  store(p.ungated, place(p.ungated), d_out * silu(z));
}

}  // namespace

void recurrent_scan(const Scan& problem, Call& call) {
  const ScanInputs& in = problem.in;
  Params p{problem, Tiling(problem.runs, in.heads, in.channels, 1, kChannels), {}};
  if (slices_of(in) > 1 && p.out.present()) p.running = take_like_x(in, DType::f32, call);
  launch_kernel(scan_recurrently, {p.tiling.blocks(), kRecurrentThreads}, p, call);
}

void gate_backward(const ScanBackward& problem, const Array& ungated, Call& call) {
  const ScanInputs& in = problem.in;
  const bool by_token = ungated.strides[1] == 1;
  const int64_t width = in.heads * in.channels, cols = by_token ? in.tokens : width;
  const Tiling tiling(in.batch, by_token ? width : in.tokens, cols, 1, kGateThreads);
  const GateParams p{in.z,   problem.d_out, problem.d_z, ungated,
                     tiling, in.channels,   cols,        by_token};
  launch_kernel(pass_gate_backward, {tiling.blocks(), kGateThreads}, p, call);
}

}  // namespace gk::cuda::ssm
