// Shares out the keys from their real lengths, so that a captured graph stays balanced. All jobs
// lie end to end, measured in tiles of keys, and each team takes an equal stretch.
#pragma once

#include "device/collective.cuh"
#include "ops/attention/cuda/decode_params.h"

namespace gk::cuda {

// A sequence with more rows than a team holds has several jobs.
struct SequenceWork {
  int64_t first_position;  // of its first new token
  int outer, first_token, rows;
  int first_key, end_key;
  int jobs, job_cost;

  GK_DEVICE SequenceWork(const DecodeParams& p, int sequence) {
    const Sequences::NewTokens tokens = p.sequences.new_tokens(sequence, p.q.count());
    first_position = tokens.first_position;
    outer = p.sequences.starts.present() ? 0 : sequence;
    first_token = tokens.first;
    rows = tokens.count * p.group;
    first_key = p.seen_from(first_position).first;
    end_key = p.seen_from(first_position + tokens.count - 1).end;
    jobs = p.by_team_rows.quotient(rows + p.team_rows - 1);
    job_cost = kSetUpTiles + ceil_div<uint32_t>(larger(end_key - first_key, 0), kTileKeys);
  }

  GK_DEVICE int cost() const { return jobs * job_cost; }
};

struct Stretch {
  int sequence, offset;  // where it begins
  int length;            // may run past the last sequence
};

// Every lane of a warp calls this. Each round narrows the search to one lane's sequences.
GK_DEVICE Stretch stretch_of(const DecodeParams& p, int team) {
  constexpr int kLeastLength = 4;
  const int lane = threadIdx.x % 32, sequences = p.sequences.lengths.cols;
  Stretch found = {0, 0, 0};
  for (int count = sequences;;) {
    const int each = ceil_div<uint32_t>(count, 32), first = found.sequence + lane * each;
    const int end = smaller(first + each, found.sequence + count);
    int own = 0;
#pragma unroll 2
    for (int sequence = first; sequence < end; ++sequence) own += SequenceWork(p, sequence).cost();
    const int so_far = warp_scan(own, Sum{});
    if (found.length == 0) {
      const int total = __shfl_sync(kAllLanes, so_far, 31);
      found.length = larger<int>(p.by_teams.quotient(total + p.teams - 1), kLeastLength);
      found.offset = team * found.length;
      if (found.offset >= total) return {sequences, 0, 0};
    }
    // In a rehearsal the lengths may change between two rounds.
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

  GK_DEVICE BlockRows(const DecodeParams& p, const Member& member, const Cut& job)
      : outer(job.outer),
        first_token(job.first_token),
        first_head(member.kv_head * p.group),
        first(job.first_row + member.first_row),
        count(smaller(job.end_row - first, p.block_rows)) {}

  // Within the sequence's new ones.
  GK_DEVICE int token(const DecodeParams& p, int row) const {
    return p.by_group.quotient(first + row);
  }
  GK_DEVICE int head(const DecodeParams& p, int row) const {
    return first_head + p.by_group.remainder(first + row);
  }
  GK_DEVICE int64_t offset_in(const Tokens& tokens, const DecodeParams& p, int row) const {
    return tokens.offset(outer, first_token + token(p, row), head(p, row));
  }
};

}  // namespace gk::cuda
