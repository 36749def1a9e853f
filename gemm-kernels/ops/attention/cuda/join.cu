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

constexpr int kThreads = 128, kPartsInFlight = 4;

GK_DEVICE QuadMean of_lane(const QuadMean& own, int distance) {
  const auto theirs = [&](float value) { return __shfl_xor_sync(kAllLanes, value, distance); };
  return {theirs(own.largest),
          theirs(own.total),
          {theirs(own.sums.x), theirs(own.sums.y), theirs(own.sums.z), theirs(own.sums.w)}};
}

GK_DEVICE void join_share(const DecodeParams& p, const Member& member, const Cut& cut,
                          bool is_real) {
  const BlockRows rows(p, member, cut);
  const int quads = larger(rows.count, 0) * p.value_quads, share = ceil_div(quads, cut.parts - 1);
  const int begin = (member.team - cut.first_team - 1) * share, end = smaller(begin + share, quads);
  int shift = 0;  // of the lanes that share a quad
  while (shift < 5 && share << (shift + 1) <= kThreads && 1 << shift < cut.parts) ++shift;
  const int sharers = 1 << shift, sharer = threadIdx.x & (sharers - 1);

#pragma unroll 1
  for (int first = begin; first < end; first += kThreads >> shift) {
    const int own = first + (threadIdx.x >> shift);
    const int row = p.by_value_quads.quotient(own), quad = own - row * p.value_quads;
    QuadMean result;
#pragma unroll 1
    for (int next = sharer; own < end && next < cut.parts; next += kPartsInFlight * sharers) {
      QuadMean parts[kPartsInFlight];
#pragma unroll
      for (int i = 0; i < kPartsInFlight; ++i) {
        const int part = next + i * sharers;
        const int64_t place = p.part_row(cut.first_team + part, part == 0, member.index, row);
        if (part < cut.parts && is_real)
          parts[i] = {p.part_lses[place], 1.0f, p.part_values[place * p.value_quads + quad]};
      }
#pragma unroll
      for (const QuadMean& part : parts) result.add(part);
    }
    for (int distance = 1; distance < sharers; distance *= 2) result.add(of_lane(result, distance));
    if (own < end && sharer == 0) write_result(p, rows, row, quad, result, 1.0f, is_real);
  }
}

// No job has the packed tokens that lie outside every sequence.
GK_DEVICE void clear_stray_tokens(const DecodeParams& p) {
#pragma unroll 1
  for (int64_t token = blockIdx.x; token < p.q.count(); token += gridDim.x) {
    if (p.sequences.standing_of(token).position >= 0) continue;
#pragma unroll 1
    for (int head = threadIdx.x / 32; head < p.q.heads(); head += kThreads / 32) {
      const Matrix out = p.out.head_of(token, head);
      for (int col = threadIdx.x % 32; col < out.cols; col += 32) set_element(out, col, 0.0f);
      if (p.lse.present()) {
        set_element(p.lse.head_of(token, head), threadIdx.x % 32,
                    element_or(p.sinks, head, -INFINITY));
      }
    }
  }
}

__global__ void __launch_bounds__(kThreads, 2)
    join_cut_jobs(const __grid_constant__ DecodeParams p) {
  ptx::admit_successor();
  __syncthreads_or(ptx::touch_argument<sizeof p, kThreads / 32>(&p, threadIdx.x / 32));
  const Member member(p);
  after_predecessor(p.rehearses, [&](bool is_real) {
    Cut cut = {member.team - 1, 2, 0, 0, 0, member.first_row + 1};
    if (is_real) cut = p.cuts[member.team];
    if (cut.parts > 0) join_share(p, member, cut, is_real);
  });
  if (p.sequences.starts.present()) clear_stray_tokens(p);
}

}  // namespace

void join_parts(const DecodeParams& params, const Call& call) {
  launch_kernel(join_cut_jobs,
                {unsigned(params.teams * params.team_size), kThreads, kRoomForSuccessor}, params,
                call);
}

}  // namespace gk::cuda
