// The gradients of Mamba-2's scan. Given the snapshots, chunks do not depend on each other. A block
// takes one chunk through several heads of a group, and sums their gradients of B and C as it goes.
#include "ops/mamba/cuda/chunk_gradients.cuh"
#include "ops/mamba/cuda/scans.h"
#include "ops/mamba/cuda/terms.h"

namespace gk::cuda::ssm {
namespace {

constexpr int kThreads = kGradientThreads;
constexpr int kFixedBytes =
    2 * StateTile::kBytes + HeadTile::kBytes + sizeof(WarpSums) + sizeof(Decays);
static_assert(kFixedBytes + HeadStage::kBytes <= 99 * 1024 && kFixedBytes % 16 == 0);

// A job is 64 channels of one head.
struct Params : ScanBackward {
  Tiling tiling;  // rows are chunks; columns are each group's shares of its jobs
  Starts starts;
  Snapshots snapshots;
  Divisor strips, shares;  // jobs to a head, and blocks to a group
  int jobs_per_block, jobs_per_group, first_part;
  int64_t chunks, state;  // the first of this launch's. Later launches add to d_x
  bool has_spare_stage;
  Terms dt_terms, a_terms, bias_terms, d_terms, b_terms, c_terms;
};

struct Job {
  int64_t head, channel;
  int part;
};

struct Block {
  const Params& p;
  int64_t batch, chunk, group;
  Piece piece;

  GK_DEVICE Job job(int index) const {
    const int strip = p.strips.remainder(index);
    return {group * p.in.heads_per_b + p.strips.quotient(index), int64_t{strip} * kHeadCols,
            p.first_part + strip};
  }

  GK_DEVICE bool opens_chunk() const { return piece.token % kSpan == 0; }

  GK_DEVICE void fill(HeadStage stage, const Job& job) const {
    const ScanInputs& in = p.in;
    const auto snapshot = [&](const Array& array, bool reaches_piece) {
      return Rectangle{
          array, array.offset(batch * p.chunks + chunk, job.head, job.channel, p.state),
          array.strides[2],
          reaches_piece ? int(smaller<int64_t>(in.channels - job.channel, kHeadCols)) : 0,
          int(smaller<int64_t>(in.size - p.state, kStateCols))};
    };
    const bool closes_chunk = piece.end() % kSpan == 0 || piece.end() == in.tokens;
    stage.x().fill<kThreads>(piece.in(in.x, batch, job.head, job.channel, in.channels));
    stage.d_y().fill<kThreads>(piece.in(p.d_out, batch, job.head, job.channel, in.channels));
    stage.state().fill<kThreads>(snapshot(p.snapshots.states, opens_chunk() && !piece.is_fresh));
    stage.d_state().fill<kThreads>(snapshot(p.snapshots.d_states, closes_chunk));
  }

  // A chunk has one term for all its pieces, which the same thread adds to each time.
  GK_DEVICE void add(float& term, float value) const {
    term = opens_chunk() ? value : term + value;
  }

  // Two neighbours at a time, straight from the sums.
  template <DType kType>
  GK_DEVICE void write_d_x(const ChunkGradients<kType>& warp, HeadStage stage, const Decays& decays,
                           const Job& job, const float (&d_input)[4][4]) const {
    const ScanInputs& in = p.in;
    const int cols = smaller<int64_t>(in.channels - job.channel, kHeadCols);
    const bool has_skip = in.D.present() && p.state == 0;
    const int64_t first_skip = in.D.offset(0, 0, job.head, job.channel);
    const int64_t corner = p.d_x.offset(batch, piece.token, job.head, job.channel);
    float d_skip[8] = {};
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const int col = 32 * warp.half + col_of(j);
      const auto skip_at = [&](int c) {
        return has_skip && c < cols ? load(in.D, first_skip + c * in.D.strides[3]) : 0.0f;
      };
      const float skip[2] = {skip_at(col), skip_at(col + 1)};
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        const int t = warp.row + row_of(i);
        const float2 x = unpack_pair<kType>(stage.x().pair(t, col));
        const float2 d_y = unpack_pair<kType>(stage.d_y().pair(t, col));
        d_skip[2 * j] += x.x * d_y.x, d_skip[2 * j + 1] += x.y * d_y.y;
        const float d_x[2] = {d_input[j][i] * decays.step[t] + skip[0] * d_y.x,
                              d_input[j][i + 1] * decays.step[t] + skip[1] * d_y.y};
        if (t >= piece.count || col >= cols) continue;
        uint16_t* target = address_of<uint16_t>(p.d_x, corner + p.d_x.offset(0, t, 0, col));
        if (p.d_x.in_chunks && p.state == 0) {
          *reinterpret_cast<uint32_t*>(target) = pack_16bit(kType, d_x[0], d_x[1]);
          continue;
        }
#pragma unroll 1
        for (int c = 0; c < 2 && col + c < cols; ++c, target += p.d_x.strides[3]) {
          const float earlier = p.state > 0 ? value_of(kType, *target) : 0.0f;
          *target = pack_16bit(kType, earlier + (c ? d_x[1] : d_x[0]), 0.0f);
        }
      }
    }
    const float sum = warp.sum_cols(d_skip);
    if (has_skip && warp.dealt_col() < cols) {
      add(p.d_terms.at(warp.row / 16, batch, chunk, job.head, job.channel + warp.dealt_col()), sum);
    }
  }

  // By one warp.
  GK_DEVICE void write_d_steps(const WarpSums& sums, const Decays& decays, const Job& job,
                               const Steps& steps) const {
    float d_step[2], d_rate, d_bias = 0;
    finish_steps(sums, decays, steps.rate(p.in), d_step, d_rate);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (i >= steps.count) continue;
      const float d_dt = d_step[i] * p.in.rule.slope(steps.biased(p.in, i));
      p.dt_terms.at(job.part, batch, piece.token + threadIdx.x % 32 * 2 + i, job.head, 0) = d_dt;
      d_bias += d_dt;
    }
    d_rate = sum_over_lanes(d_rate, 32), d_bias = sum_over_lanes(d_bias, 32);
    if (threadIdx.x % 32 != 0) return;
    add(p.a_terms.at(job.part, batch, job.head, chunk, 0), d_rate);
    if (p.bias_terms.present()) add(p.bias_terms.at(job.part, batch, chunk, job.head, 0), d_bias);
  }

  GK_DEVICE void write_group(const Terms& terms, int share, int row, int half,
                             float (&sums)[8][4]) const {
    const int cols = smaller<int64_t>(p.in.size - p.state, kStateCols) - 64 * half;
    float* corner = &terms.at(share, batch, piece.token + row, group, p.state + 64 * half);
    each_sum(sums, [&](float sum, int r, int c) {
      if (row + r < piece.count && c < cols) corner[r * terms.strides[1] + c] = sum;
    });
  }
};

template <DType kType>
__global__ void __launch_bounds__(kThreads, 1) scan_chunks_back(const __grid_constant__ Params p) {
  const StateTile b{ptx::dynamic_shared()}, c{b.address + StateTile::kBytes};
  const HeadTile mixing{c.address + StateTile::kBytes};
  WarpSums& sums = ptx::shared_at<WarpSums>(mixing.address + HeadTile::kBytes);
  Decays& decays = ptx::shared_at<Decays>(b.address + kFixedBytes - sizeof(Decays));
  HeadStage stage{b.address + kFixedBytes};
  HeadStage spare{stage.address + (p.has_spare_stage ? HeadStage::kBytes : 0)};
  ptx::wait_for_predecessor();
  const ScanInputs& in = p.in;
  const Place at = p.tiling.place(blockIdx.x, 0, 0);
  const int share = p.shares.remainder(at.col), first_job = share * p.jobs_per_block;
  const int end_job = smaller(first_job + p.jobs_per_block, p.jobs_per_group);
  const bool finds_decays = threadIdx.x / 32 == kThreads / 32 - 1;
  Block block{p, at.batch, at.row, p.shares.quotient(at.col), {at.row * kSpan, 0, false}};
  const Piece& piece = block.piece;

  do {
    block.piece = Piece::at(in, p.starts, at.batch, piece.end());
    b.fill<kThreads>(piece.in(in.B, at.batch, block.group, p.state, in.size));
    c.fill<kThreads>(piece.in(in.C, at.batch, block.group, p.state, in.size));
    ChunkGradients<kType> warp{b, c, mixing, sums};
    Steps steps;
    // The first round has no job, and only loads.
    for (int index = first_job - 1; index < end_job; ++index) {
      const bool has_job = index >= first_job, has_next = index + 1 < end_job;
      Steps next_steps;
      if (finds_decays && has_next) {
        next_steps = Steps(in, at.batch, block.job(index + 1).head, piece);
      }
      // With one stage, the next job's loads can only start once this one is done.
#pragma unroll 1
      for (int turn = 0; turn < 2; ++turn) {
        if (turn == !p.has_spare_stage) {
          if (has_next) block.fill(spare, block.job(index + 1));
        } else if (has_job) {
          if (index == first_job) warp.find_scores();
          warp.before_mixing(stage, decays);
          __syncthreads();
          float d_input[4][4] = {};
          warp.find_d_input(stage, decays, d_input);
          block.write_d_x(warp, stage, decays, block.job(index), d_input);
          __syncthreads();
        }
      }
      if (finds_decays) {
        if (has_job) block.write_d_steps(sums, decays, block.job(index), steps);
        __syncwarp();
        decays.compute(in, steps = next_steps);
      }
      ptx::wait_for_copies();
      __syncthreads();
      const HeadStage used = stage;
      stage = spare, spare = used;
    }
    store_sums<kType>(warp.d_scores, mixing.from(warp.row, 32 * warp.half));
    __syncthreads();
    warp.add_d_scores();
    block.write_group(p.b_terms, share, warp.row, warp.half, warp.d_b);
    block.write_group(p.c_terms, share, warp.row, warp.half, warp.d_c);
    __syncthreads();
  } while (piece.end() % kSpan != 0 && piece.end() < in.tokens);
}

}  // namespace

void chunked_scan_backward(const ScanBackward& problem, Call& call) {
  // Fewer, longer blocks write fewer terms for B and C. The bits must not depend on the GPU.
  constexpr int64_t kEnoughBlocks = 1024, kFewestJobs = 4;
  const ScanInputs& in = problem.in;
  const int64_t chunks = chunks_of(in), strips = ceil_div<int64_t>(in.channels, kHeadCols);
  const int64_t slices = ceil_div<int64_t>(in.size, kStateCols), parts = strips * slices;
  const int64_t jobs = in.heads_per_b * strips;
  const int64_t wanted = ceil_div(kEnoughBlocks, in.batch * chunks * in.b_groups);
  const int64_t per_block = larger(ceil_div(jobs, wanted), kFewestJobs);
  const int64_t shares = ceil_div(jobs, per_block);

  const Extent by_group{in.batch, in.tokens, in.b_groups, in.size};
  const SumOfTerms dt(problem.d_dt, {in.batch, in.tokens, in.heads, 1}, parts, call);
  const SumOfTerms a(problem.d_A, {in.batch, in.heads, chunks, 1}, parts, call);
  const SumOfTerms bias(problem.d_dt_bias, {in.batch, chunks, in.heads, 1}, parts, call);
  const SumOfTerms d(problem.d_D, {in.batch, chunks, in.heads, in.channels}, kSpan / 16, call);
  const SumOfTerms b(problem.d_B, by_group, shares, call), c(problem.d_C, by_group, shares, call);

  const Starts starts = find_starts(in, call);
  const int most_bytes = device_facts(call.device).shared_bytes_per_sm - kReservedSharedBytes;
  Params p{problem,
           Tiling(in.batch, chunks, in.b_groups * shares, 1, 1),
           starts,
           take_snapshots(problem, starts, call),
           Divisor(strips),
           Divisor(shares),
           int(per_block),
           int(jobs),
           0,
           chunks,
           0,
           kFixedBytes + 2 * HeadStage::kBytes <= most_bytes,
           dt.terms,
           a.terms,
           bias.terms,
           d.terms,
           b.terms,
           c.terms};
  const size_t bytes = kFixedBytes + (1 + p.has_spare_stage) * HeadStage::kBytes;
  const auto kernel =
      in.x.type == DType::bf16 ? scan_chunks_back<DType::bf16> : scan_chunks_back<DType::f16>;
  for (; p.state < in.size; p.state += kStateCols, p.first_part += strips) {
    launch_kernel(kernel, {p.tiling.blocks(), kThreads, bytes}, p, call);
  }
  for (const SumOfTerms* sum : {&dt, &a, &bias, &d, &b, &c}) sum->finish(call);
}

}  // namespace gk::cuda::ssm
