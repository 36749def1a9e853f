// Joins the parts of jobs that were cut. It has the decode kernel's blocks, and those that
// continued a job share out its results, so that each has as much to read however many parts there
// are.
#include "device/rehearsal.cuh"
#include "device/runtime.h"
#include "device/tiling.cuh"
#include "ops/attention/cuda/heads.cuh"
#include "ops/attention/cuda/kernels.h"
#include "ops/attention/cuda/results.cuh"
#include "ptx/cache.cuh"

namespace gk::cuda {
namespace {

constexpr int kMostThreads = 512, kPartsInFlight = 4;

// This lane's share of the parts.
GK_DEVICE QuadMean mean_of_parts(const DecodeParams& p, const Member& member, const Cut& cut,
                                 int row, int quad, int first, int step, bool is_real) {
  QuadMean result;
#pragma unroll 1
  for (int next = first; next < cut.parts; next += kPartsInFlight * step) {
    QuadMean parts[kPartsInFlight];
    float largest = result.largest;
#pragma unroll
    for (int i = 0; i < kPartsInFlight; ++i) {
      const int part = next + i * step;
      const uint32_t place = p.part_row(cut.first_team + part, part == 0, member.index, row);
      if (part < cut.parts && is_real)
        parts[i] = {p.part_lses[place], 1.0f, p.part_values[place * p.value_quads + quad]};
    }
#pragma unroll
    for (const QuadMean& part : parts) largest = fmaxf(largest, part.largest);
    result.raise_to(largest);
#pragma unroll
    for (const QuadMean& part : parts) result.add(part);
  }
  return result;
}

GK_DEVICE void join_lanes(QuadMean& own, int lanes) {
  float largest = own.largest;
#pragma unroll 1
  for (int distance = 1; distance < lanes; distance *= 2)
    largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, distance));
  own.raise_to(largest);
#pragma unroll 1
  for (int distance = 1; distance < lanes; distance *= 2) {
    for (float* sum : {&own.total, &own.sums.x, &own.sums.y, &own.sums.z, &own.sums.w})
      *sum += __shfl_xor_sync(kAllLanes, *sum, distance);
  }
}

GK_DEVICE void join_share(const DecodeParams& p, const Member& member, const Cut& cut,
                          bool is_real) {
  const BlockRows rows(p, member, cut.rows);
  const int quads = rows.count * p.value_quads;
  // Of the lanes that share a quad: as many as have work, if there are enough for all quads.
  const int spare = __clz(quads) - __clz((cut.parts - 1) * blockDim.x);
  const int shift =
      smaller(32 - __clz(uint32_t(cut.parts - 1) / kPartsInFlight), smaller(larger(spare, 0), 5));
  const int sharer = threadIdx.x & ((1 << shift) - 1), each = blockDim.x >> shift;
#pragma unroll 1
  for (int first = (member.team - cut.first_team - 1) * each; first < quads;
       first += (cut.parts - 1) * each) {
    const int own = first + (threadIdx.x >> shift);
    const int row = p.by_value_quads.quotient(own), quad = own - row * p.value_quads;
    const bool exists = is_real && own < quads;
    int64_t offset = rows.offset_in(p.problem.out, p, row);
    QuadMean result = mean_of_parts(p, member, cut, row, quad, sharer, 1 << shift, exists);
    join_lanes(result, 1 << shift);
    float4 mean = result.mean(1.0f);
    asm volatile("" : "+l"(offset), "+f"(mean.x));  // so that a rehearsal gets this far
    if (!exists || sharer > 0) continue;
    write_quad(p, offset, quad, mean);
    if (quad == 0) write_lse(p, rows, row, result.lse());
  }
}

// No job has the packed tokens that lie outside every sequence.
GK_DEVICE void clear_stray_tokens(const PagedAttentionProblem& p) {
#pragma unroll 1
  for (int64_t token = blockIdx.x; token < p.q.count(); token += gridDim.x) {
    if (p.sequences.standing_of(token).position >= 0) continue;
#pragma unroll 1
    for (int head = threadIdx.x / 32; head < p.q.heads(); head += blockDim.x / 32) {
      const Matrix out = p.out.head_of(token, head);
      for (int col = threadIdx.x % 32; col < out.cols; col += 32) set_element(out, col, 0.0f);
      if (p.lse.present()) {
        set_element(p.lse.head_of(token, head), threadIdx.x % 32,
                    element_or(p.sinks, head, -INFINITY));
      }
    }
  }
}

__global__ void __launch_bounds__(kMostThreads, 2)
    join_cut_jobs(const __grid_constant__ DecodeParams p) {
  ptx::admit_successor();
  __syncthreads_or(ptx::touch_argument<sizeof p, 4>(&p, threadIdx.x / 32 % 4));
  const Member member(p);
  after_predecessor(p.starts_early, [&](bool is_real) {
    Cut cut = {{0, 0, 0, member.first_row + 1}, member.team - 1, 2 * kPartsInFlight};
    if (is_real) cut = p.cuts[member.team];
    if (cut.parts > 0) join_share(p, member, cut, is_real);
  });
  if (p.problem.sequences.starts.present()) clear_stray_tokens(p.problem);
}

}  // namespace

void join_parts(const DecodeParams& params, const Call& call) {
  const unsigned threads = params.block_rows * params.value_quads <= 512 ? 128 : kMostThreads;
  launch_kernel(join_cut_jobs,
                {unsigned(params.teams * params.team_size), threads, kRoomForSuccessor}, params,
                call);
}

}  // namespace gk::cuda
