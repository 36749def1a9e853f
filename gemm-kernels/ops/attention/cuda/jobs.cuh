// Shares out the keys from their real lengths, so that a captured graph stays balanced. All jobs
// lie end to end, measured in tiles of keys, and each team takes an equal stretch.
#pragma once

#include "device/collective.cuh"
#include "ops/attention/cuda/decode_params.h"
#include "ops/attention/cuda/indices.cuh"

namespace gk::cuda {

struct SeenKeys {
  int first, end;

  GK_DEVICE SeenKeys(const DecodeParams& p, int position)
      : first(larger(position + 1 - p.window, 0)),
        end(larger(smaller(position + 1, p.capacity), first)) {}
};

// A sequence with more rows than a team holds has several jobs.
struct SequenceWork {
  Rows rows;
  int first_position;  // of its first new token
  int first_key;
  int job_cost, cost;

  GK_DEVICE SequenceWork(const DecodeParams& p, int sequence) {
    const Matrix &lengths = p.problem.sequences.lengths, &starts = p.problem.sequences.starts;
    const FetchedIndex length(lengths, sequence * lengths.col_stride, true);
    int first = 0, end = p.tokens;
    if (starts.present()) {
      const FetchedIndex own(starts, sequence * starts.col_stride, true);
      end = FetchedIndex(starts, (sequence + 1) * starts.col_stride, true)
                .clamped(starts, kLargestCount);
      first = own.clamped(starts, p.tokens);
    }
    const int tokens = larger(smaller(end, p.tokens) - first, 0);
    rows = {starts.present() ? 0 : sequence, first, 0, tokens * p.group};
    first_position = length.clamped(lengths, 2 * kLargestCount) - (end - first);
    first_key = SeenKeys(p, first_position).first;
    const int end_key = smaller(first_position + tokens, p.capacity);
    job_cost = kSetUpTiles + ceil_div<uint32_t>(larger(end_key - first_key, 0), kTileKeys);
    cost = p.by_team_rows.quotient(rows.end + p.team_rows - 1) * job_cost;
  }
};

struct Stretch {
  int sequence, offset;  // where it begins
  int length;            // may run past the last sequence
};

// Every lane of a warp calls this. Each round narrows the search to one lane's sequences.
GK_DEVICE Stretch stretch_of(const DecodeParams& p, int team) {
  const auto share_of = [&](int total) {
    return larger<int>(p.by_teams.quotient(total + p.teams - 1), p.least_stretch);
  };
  const int lane = threadIdx.x % 32;
  Stretch found = {0, 0, 0};
#pragma unroll 1
  for (int count = p.sequences;;) {
    const int each = ceil_div<uint32_t>(count, 32), first = found.sequence + lane * each;
    const int end = smaller(first + each, found.sequence + count);
    int own = 0;
#pragma unroll 1
    for (int sequence = first; sequence < end; ++sequence) own += SequenceWork(p, sequence).cost;
    if (found.length == 0) {
      const int total = __reduce_add_sync(kAllLanes, own);
      found.length = share_of(total);
      found.offset = team * found.length;
      if (found.offset >= total) return {p.sequences, 0, 0};
      if (count == 1) return found;
    }
    const int so_far = warp_scan(own, Sum{});
    // For a scout the lengths may change between two rounds.
    const int holder = larger(__ffs(__ballot_sync(kAllLanes, so_far > found.offset)) - 1, 0);
    found.offset -= __shfl_sync(kAllLanes, so_far - own, holder);
    found.sequence += holder * each;
    if (each == 1) return found;
    count = smaller(each, count - holder * each);
  }
}

// A block's place in its team.
struct Member {
  int team, index;
  int kv_head, first_row;

  GK_DEVICE explicit Member(const DecodeParams& p)
      : team(p.by_team_size.quotient(blockIdx.x)),
        index(p.by_team_size.remainder(blockIdx.x)),
        kv_head(p.by_kv_heads.remainder(index)),
        first_row(p.by_kv_heads.quotient(index) * p.block_rows) {}
};

// The rows that one block has of a job.
struct BlockRows {
  int outer, first_token, first_head;
  int first, count;

  BlockRows() = default;
  GK_DEVICE BlockRows(const DecodeParams& p, const Member& member, const Rows& job)
      : outer(job.outer),
        first_token(job.first_token),
        first_head(member.kv_head * p.group),
        first(job.first + member.first_row),
        count(smaller(job.end - first, p.block_rows)) {}

  // Within the sequence's new ones.
  GK_DEVICE int token(const DecodeParams& p, int row) const {
    return p.by_group.quotient(first + row);
  }
  GK_DEVICE int head(const DecodeParams& p, int row) const {
    return first_head + p.by_group.remainder(first + row);
  }
  GK_DEVICE int64_t offset_in(const Tokens& tokens, const DecodeParams& p, int row) const {
    return tokens.offset(uint32_t(outer), uint32_t(first_token + token(p, row)),
                         uint32_t(head(p, row)));
  }
};

// A block's part of a job, as its producers tell its consumers. One without rows is the last.
struct alignas(16) Job {
  BlockRows rows;
  int first_position;
  int first_key, end_key;
  int part_row;  // where its results go if it is cut; or else -1
  int is_start;
};
static_assert(sizeof(Job) == 48);

}  // namespace gk::cuda
