// The argument of the tensor-core decode kernel.
//
// A row is one query head of one new token. A block takes rows that share a KV head, and a team is
// the blocks that take the same keys for all KV heads. A job is a team's work on one sequence.
#pragma once

#include <vector_types.h>

#include "core/divisor.h"
#include "ops/attention/problem.h"

namespace gk::cuda {

inline constexpr int kDecodeWarps = 4, kDecodeThreads = 32 * kDecodeWarps;
inline constexpr int kTileKeys = 16;
inline constexpr int kSetUpTiles = 3;  // what starting and finishing a job costs
inline constexpr int kLineBytes = 128;

// Smaller heads are padded with zeros. Where the sizes differ, values are the keys' first columns.
struct DecodeShape {
  int size, value_size;
  int octets;  // of rows, for each warp

  constexpr bool is_latent() const { return size != value_size; }
  // Neighbouring warps that have the same logits and share out the values' columns, for want of
  // registers. They count as one warp below.
  constexpr int column_warps() const { return is_latent() ? 2 : 1; }
  constexpr int warps() const { return kDecodeWarps / column_warps(); }
  constexpr int key_pitch(int bytes) const { return round_up(size * bytes, kLineBytes); }
  constexpr int pitch(int bytes) const { return key_pitch(bytes) * (is_latent() ? 1 : 2); }
  constexpr int tiles(int bytes) const {
    return pitch(bytes) <= 256 ? 8 : pitch(bytes) <= 512 ? 4 : 2;
  }
  // Each key's row, and after those their positions.
  constexpr int stage_bytes(int bytes) const {
    return tiles(bytes) * kTileKeys * (pitch(bytes) + 4);
  }
  // A row's sums, its largest logit and its total weight. The padding spreads rows over the banks.
  constexpr int result_pitch() const { return 4 * (value_size + 4); }
};

inline constexpr DecodeShape kDecodeShapes[] = {{64, 64, 1},   {64, 64, 2},   {128, 128, 1},
                                                {128, 128, 2}, {256, 256, 1}, {576, 512, 1}};

// Says that a team began within a job. The job's parts are those of neighbouring teams.
struct Cut {
  int32_t first_team, parts;  // no parts if it did not
  int32_t outer, first_token;
  int32_t first_row, end_row;
};

struct DecodeParams : PagedAttentionProblem {
  int32_t group;  // query heads for each KV head
  int32_t teams, team_size;
  int32_t block_rows, team_rows;
  int32_t key_warps;  // that share out a stage's tiles; the others share out the rows
  int32_t stages;
  int32_t value_quads;
  Divisor by_group, by_page_size, by_kv_heads, by_team_size, by_team_rows, by_teams, by_value_quads;
  bool has_whole_vectors, writes_quads, rehearses;

  // Without cuts, each team takes one sequence.
  Cut* cuts;
  // [teams, 2, team size, block rows]: of the job that a team continues, and of one that it leaves.
  float* part_lses;  // in powers of two
  float4* part_values;

  GK_HOST_DEVICE int64_t part_row(int team, bool starts_job, int member, int row) const {
    return int64_t{(2 * team + starts_job) * team_size + member} * block_rows + row;
  }
};

}  // namespace gk::cuda
