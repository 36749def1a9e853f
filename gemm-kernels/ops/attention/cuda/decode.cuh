// The decode kernel: a block streams its stretch of keys through two or three stages.
#pragma once

#include <iterator>
#include <utility>

#include "device/rehearsal.cuh"
#include "ops/attention/cuda/heads.cuh"
#include "ops/attention/cuda/kernels.h"
#include "ops/attention/cuda/warp_attention.cuh"

namespace gk::cuda {

GK_DEVICE uint32_t decode_memory() {
  extern __shared__ __align__(kLineBytes) char shared[];
  return __cvta_generic_to_shared(shared);
}

// The warps of a rehearsal may read different lengths, and so take different ways.
GK_DEVICE void meet(bool is_real) {
  if (is_real) __syncthreads();
}

// Leaves each warp's result in shared memory.
template <class T>
GK_DEVICE void attend_to_keys(const DecodeParams& p, const BlockRows& rows, int64_t first_position,
                              Keys keys, bool is_real) {
  constexpr int kWarpRows = 8 * T::kOctets;
  const int warp = threadIdx.x / 32 / T::kColumnWarps;
  const int first_row = (warp >> __ffs(p.key_warps) - 1) * kWarpRows;
  const uint32_t memory = decode_memory(), last_stage = memory + (p.stages - 1) * T::kStageBytes;
  const auto after = [&](uint32_t stage) {
    return stage == last_stage ? memory : stage + T::kStageBytes;
  };
  p.has_whole_vectors ? load_queries<T, true>(p, rows, last_stage, is_real)
                      : load_queries<T, false>(p, rows, last_stage, is_real);
  WarpAttention<T> attention(p, rows, first_position, first_row,
                             p.scale * kLog2E * element_or(p.k.scales, keys.kv_head, 1.0f));

  const int first_key = keys.first, ahead = (p.stages - 1) * T::kStageKeys;
  if (!is_real) keys.end = smaller(keys.end, first_key + T::kStageKeys);
  uint32_t filling = memory;
#pragma unroll 1
  for (int key = first_key - ahead; key < keys.end; key += T::kStageKeys) {
    if (key >= first_key) {
      p.stages == 2 ? ptx::wait_for_copies_but<0>() : ptx::wait_for_copies_but<1>();
      meet(is_real);
      if (key == first_key) {
        attention.read_queries(last_stage + first_row * T::kQueryPitch, p.q.first.type);
        meet(is_real);
      }
    }
    keys.first = key + ahead;
    p.has_whole_vectors ? load_stage<T, true>(p, keys, filling, is_real)
                        : load_stage<T, false>(p, keys, filling, is_real);
    ptx::commit_copies();
    filling = after(filling);  // which holds `key`
    if (key < first_key || first_row >= rows.count) continue;
    const int tiles = smaller<int>(ceil_div<uint32_t>(keys.end - key, kTileKeys), T::kTiles);
#pragma unroll 1
    for (int tile = warp & (p.key_warps - 1); tile < tiles; tile += p.key_warps)
      attention.attend(filling, tile, p.softcap * kLog2E);
  }
  ptx::wait_for_copies();
  meet(is_real);
  attention.write(memory + warp * kWarpRows * T::kResultPitch);
  meet(is_real);
}

// Joins the warps' results, into the output or into one part of a job that is cut.
template <class T>
GK_DEVICE void finish_rows(const DecodeParams& p, const Member& member, const BlockRows& rows,
                           bool starts_job, bool is_whole, bool is_real) {
  constexpr int kWarpRows = 8 * T::kOctets, kQuads = T::kValueSize / 4;
  const float scale = element_or(p.v.scales, member.kv_head, 1.0f);
#pragma unroll 1
  for (int i = threadIdx.x; i < rows.count * kQuads; i += kDecodeThreads) {
    const int row = i / kQuads, quad = i % kQuads;
    if (quad >= p.value_quads) continue;
    QuadMean result;
    if (starts_job && p.sinks.present())
      result.add({kLog2E * element(p.sinks, rows.head(p, row)), 1.0f});
    const int first = row / kWarpRows * p.key_warps * kWarpRows + row % kWarpRows;
#pragma unroll
    for (int warp = 0; warp < kDecodeWarps; ++warp) {
      if (warp >= p.key_warps) break;
      const uint32_t from = decode_memory() + (first + warp * kWarpRows) * T::kResultPitch;
      const float2 weights = ptx::shared_at<float2>(from + 16 * kQuads);
      result.add({weights.x, weights.y, ptx::shared_at<float4>(from + 16 * quad)});
    }
    if (is_whole) {
      write_result(p, rows, row, quad, result, scale, is_real);
    } else if (is_real) {
      const int64_t place = p.part_row(member.team, starts_job, member.index, row);
      p.part_values[place * p.value_quads + quad] = result.mean(scale);
      if (quad == 0) p.part_lses[place] = result.lse();
    }
  }
  meet(is_real);
}

template <class T>
GK_DEVICE void attend_to_stretch(const DecodeParams& p, bool is_real) {
  // Held in shared memory across each job, where the widest heads have no register to spare.
  __shared__ struct {
    Stretch left;
    Cut cut;
    bool starts_job, is_whole;
  } kept_by_warps[kDecodeWarps];
  auto& kept = kept_by_warps[threadIdx.x / 32];
  const int team = Member(p).team;
  Stretch left = p.cuts ? stretch_of(p, team) : Stretch{team, 0, INT32_MAX};
  const auto tells_of_cut = [&] {
    return is_real && p.cuts && Member(p).index == 0 && threadIdx.x == 0;
  };
  if (tells_of_cut()) p.cuts[team].parts = 0;

#pragma unroll 1
  while (left.length > 0 && left.sequence < (p.cuts ? p.sequences.lengths.cols : team + 1)) {
    const SequenceWork work(p, left.sequence);
    if (left.offset >= work.cost()) {
      ++left.sequence, left.offset = 0;
      continue;
    }
    const int job = work.jobs == 1 ? 0 : left.offset / work.job_cost;
    const int begin = left.offset - job * work.job_cost;
    const int end = begin + smaller(work.job_cost - begin, left.length);
    Cut cut = {0, 0, work.outer, work.first_token, job * p.team_rows, work.rows};
    if (tells_of_cut() &&
        begin > 0) {  // so this is the stretch's start, and it has its full length
      const int before = ceil_div(begin, left.length);
      cut.first_team = team - before;
      cut.parts = before + ceil_div(work.job_cost - begin, left.length);
      p.cuts[team] = cut;
    }
    const int sequence = left.sequence;
    left.length = is_real ? left.length - (end - begin) : 0;
    left.offset += end - begin;
    if (left.offset == work.cost()) ++left.sequence, left.offset = 0;
    const BlockRows rows(p, Member(p), cut);
    if (rows.count <= 0) continue;

    if (threadIdx.x % 32 == 0) kept = {left, cut, begin == 0, end - begin == work.job_cost};
    __syncwarp();
    const auto key_at = [&](int cost) {
      return work.first_key + larger(cost - kSetUpTiles, 0) * kTileKeys;
    };
    const int seen = p.seen_from(work.first_position + rows.token(p, rows.count - 1)).end;
    attend_to_keys<T>(p, rows, work.first_position,
                      {sequence, Member(p).kv_head, key_at(begin), smaller(key_at(end), seen)},
                      is_real);
    left = kept.left;
    finish_rows<T>(p, Member(p), BlockRows(p, Member(p), kept.cut), kept.starts_job, kept.is_whole,
                   is_real);
  }
}

template <class T>
__global__ void __launch_bounds__(kDecodeThreads, 2)
    attend_in_teams(const __grid_constant__ DecodeParams p) {
  ptx::admit_successor();
  __syncthreads_or(ptx::touch_argument<sizeof p, kDecodeWarps>(&p, threadIdx.x / 32));
  after_predecessor(p.rehearses, [&](bool is_real) {
    attend_to_stretch<T>(p, is_real);
    __syncthreads();
  });
}

template <DType kCache>
DecodeKernel decode_kernel(int shape) {
  return [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    const DecodeKernel kernels[] = {attend_in_teams<DecodeTraits<kCache, kIndex>>...};
    return kernels[shape];
  }(std::make_integer_sequence<int, std::size(kDecodeShapes)>{});
}

}  // namespace gk::cuda
