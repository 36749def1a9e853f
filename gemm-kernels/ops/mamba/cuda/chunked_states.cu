// Carries only the state from chunk to chunk. Its gradient obeys the same recurrence from the other
// end, with d_out for x and C for B.
#include "ops/mamba/cuda/chunks.cuh"
#include "ops/mamba/cuda/scans.h"

namespace gk::cuda::ssm {
namespace {

constexpr int kThreads = 128;
constexpr int kStageBytes = StateTile::kBytes + HeadTile::kBytes + sizeof(Decays);
constexpr int kSharedBytes = 2 * kStageBytes + StateTile::kBytes;

struct Sweep {
  Array values, keys, first, last, snapshots;
};

struct Params {
  Scan scan;        // for its inputs and ranges
  Sweep sweeps[2];  // forwards and backwards, by blockIdx.y
  Tiling tiling;    // with a row for each 128 states of each head
  Divisor slices;
  Starts starts;
};

// Only one piece of a chunk reaches the next chunk: the last, or going backwards the first. It is
// fresh if the state from before does not get through.
GK_DEVICE Piece reaching_piece(const Params& p, const TokenRange& range, int64_t chunk,
                               bool backwards) {
  const int64_t token = range.begin + chunk * kSpan;
  const int count = smaller<int64_t>(range.end - token, kSpan);
  const uint64_t mask = p.starts.of(range.batch, chunk);
  if (mask == 0) return {token, count, false};
  if (backwards) return {token, __ffsll(mask) - 1, true};
  const int skipped = 63 - __clzll(mask);
  return {token + skipped, count - skipped, true};
}

template <DType kType>
__global__ void __launch_bounds__(kThreads, 2) sweep_chunks(const __grid_constant__ Params p) {
  uint32_t stage = ptx::dynamic_shared(), spare = stage + kStageBytes;
  const int row = threadIdx.x / 32 * 16;
  const StateTile scratch = StateTile{stage + 2 * kStageBytes}.from(row, 0);
  const auto values_of = [](uint32_t at) { return HeadTile{at + StateTile::kBytes}; };
  const auto decays_of = [](uint32_t at) -> Decays& {
    return ptx::shared_at<Decays>(at + StateTile::kBytes + HeadTile::kBytes);
  };
  ptx::wait_for_predecessor();
  const ScanInputs& in = p.scan.in;
  const bool backwards = blockIdx.y == 1;
  const Sweep& sweep = p.sweeps[blockIdx.y];
  const Place at = p.tiling.place(blockIdx.x, 0, 0);
  const TokenRange range = p.scan.range(at.batch);
  const int64_t batch = range.batch, head = p.slices.quotient(at.row), channel = at.col + row;
  const int64_t first_state = int64_t{p.slices.remainder(at.row)} * kStateCols;
  const int64_t group = head / in.heads_per_b;
  const int64_t chunks = ceil_div<int64_t>(range.end - range.begin, kSpan);
  const auto chunk_at = [&](int64_t i) { return backwards ? chunks - 1 - i : i; };

  WarpState<kType> state;
  if (backwards || range.has_initial) {
    state.template transfer<true>(in, sweep.first, batch, head, channel, first_state,
                                  scratch.address);
  }
  bool is_fresh = false;
  for (int64_t i = -1; i < chunks; ++i) {  // the first round only loads
    Piece next{};
    Steps steps;
    if (i + 1 < chunks) {
      next = reaching_piece(p, range, chunk_at(i + 1), backwards);
      StateTile{spare}.fill<kThreads>(next.in(sweep.keys, batch, group, first_state, in.size));
      values_of(spare).template fill<kThreads>(
          next.in(sweep.values, batch, head, at.col, in.channels));
      if (row == 0) steps = Steps(in, batch, head, next);
    }
    if (i >= 0 && sweep.snapshots.present()) {
      store_sums<kType>(state.sums, scratch);
      __syncwarp();
      const int col = threadIdx.x % 16 * kChunk;
      const int rows =
          first_state + col < in.size ? smaller<int64_t>(in.channels - channel, 16) : 0;
      uint16_t* corner = address_of<uint16_t>(
          sweep.snapshots,
          sweep.snapshots.offset(batch * chunks + chunk_at(i), head, channel, first_state + col));
      for (int r = threadIdx.x % 32 / 16; r < rows; r += 2) {
        store_packed(corner + r * sweep.snapshots.strides[2], scratch.chunk(r, col));
      }
    }
    if (i >= 0) {
      const Decays& decays = decays_of(stage);
      if (is_fresh) state.clear();
      state.advance(decays.whole(), values_of(stage).from(0, row), StateTile{stage}, [&](int t) {
        return backwards ? decays.from_start[t] : decays.step[t] * decays.to_end[t];
      });
    }
    if (row == 0) decays_of(spare).compute(in, steps);
    ptx::wait_for_copies();
    __syncthreads();
    const uint32_t used = stage;
    stage = spare, spare = used, is_fresh = next.is_fresh;
  }
  state.template transfer<false>(in, sweep.last, at.batch, head, channel, first_state,
                                 scratch.address);
}

void launch_sweeps(const Scan& scan, const Sweep& forwards, const Sweep* backwards,
                   const Starts& starts, const Call& call) {
  const ScanInputs& in = scan.in;
  const int64_t slices = ceil_div<int64_t>(in.size, kStateCols);
  const Params p{scan,
                 {forwards, backwards ? *backwards : Sweep()},
                 Tiling(scan.runs, in.heads * slices, in.channels, 1, kHeadCols),
                 Divisor(slices),
                 starts};
  launch_kernel(in.x.type == DType::bf16 ? sweep_chunks<DType::bf16> : sweep_chunks<DType::f16>,
                {dim3(p.tiling.blocks(), backwards ? 2 : 1), kThreads, kSharedBytes}, p, call);
}

struct StartsParams {
  Array seq_idx;
  int64_t tokens, chunks;
  Tiling tiling;
  uint64_t* masks;
};

__global__ void __launch_bounds__(kThreads) mark_starts(const StartsParams p) {
  ptx::wait_for_predecessor();
  const Place at = p.tiling.place(blockIdx.x, 0, threadIdx.x / 32);
  if (at.col >= p.chunks) return;
  const uint64_t low = starts_from(p.seq_idx, at.batch, at.col * kSpan, p.tokens);
  const uint64_t high = starts_from(p.seq_idx, at.batch, at.col * kSpan + 32, p.tokens);
  if (threadIdx.x % 32 == 0) p.masks[at.batch * p.chunks + at.col] = low | high << 32;
}

}  // namespace

Starts find_starts(const ScanInputs& in, Call& call) {
  if (!in.seq_idx.present()) return {};
  const int64_t chunks = chunks_of(in);
  auto* masks = static_cast<uint64_t*>(call.take(in.batch * chunks * sizeof(uint64_t)));
  const StartsParams p{in.seq_idx, in.tokens, chunks, Tiling(in.batch, 1, chunks, 1, kThreads / 32),
                       masks};
  launch_kernel(mark_starts, {p.tiling.blocks(), kThreads}, p, call);
  return {masks, chunks};
}

void chunked_final_states(const Scan& problem, Call& call) {
  const ScanInputs& in = problem.in;
  launch_sweeps(problem, {in.x, in.B, in.initial, problem.final, {}}, nullptr, {}, call);
}

Snapshots take_snapshots(const ScanBackward& problem, const Starts& starts, Call& call) {
  const ScanInputs& in = problem.in;
  const auto take = [&] {
    const int64_t cols = round_up<int64_t>(in.size, kChunk), head = in.channels * cols;
    void* data = call.take(in.batch * chunks_of(in) * in.heads * head * size_of(in.x.type));
    return Array{data, in.x.type, true, {in.heads * head, head, cols, 1}};
  };
  const Snapshots snapshots{take(), take()};
  const Sweep backwards{problem.d_out, in.C, problem.d_final, problem.d_initial,
                        snapshots.d_states};
  launch_sweeps({in, {}, {}, {}, in.batch}, {in.x, in.B, in.initial, {}, snapshots.states},
                &backwards, starts, call);
  return snapshots;
}

}  // namespace gk::cuda::ssm
