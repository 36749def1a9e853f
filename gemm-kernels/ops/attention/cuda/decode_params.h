// The argument of the tensor-core decode kernels.
//
// A row is one query head of one new token. A block takes rows that share a KV head, and a team is
// the blocks that take the same keys for all KV heads. A job is a team's work on one sequence.
#pragma once

#include <vector_types.h>

#include "core/divisor.h"
#include "ops/attention/problem.h"

namespace gk::cuda {

inline constexpr int kTileKeys = 16;
inline constexpr int kSetUpTiles = 2;  // what starting and finishing a job costs
inline constexpr int kLineBytes = 128;
inline constexpr int kMostConsumers = 8;
inline constexpr int kLargestCount = 1 << 29;  // of keys, pages and rows

// Smaller heads are padded with zeros. Where the sizes differ, values are the keys' first columns.
struct DecodeShape {
  int size, value_size;
  // A unit is the warps that have the same rows and keys: one with mma.sync, or four with wgmma.
  // For want of registers it may be twice that, where each half has half of the values' columns.
  int unit_rows, halves = 1;

  constexpr bool is_latent() const { return size != value_size; }
  constexpr bool uses_wgmma() const { return unit_rows == 64; }
  constexpr int unit_warps() const { return (uses_wgmma() ? 4 : 1) * halves; }

  constexpr int key_lines(int bytes) const { return ceil_div(size * bytes, kLineBytes); }
  constexpr int lines(int bytes) const { return key_lines(bytes) * (is_latent() ? 1 : 2); }
  constexpr int tiles(int bytes) const {
    return uses_wgmma() ? 4 : lines(bytes) <= 2 ? 8 : lines(bytes) <= 4 ? 4 : 2;
  }
  // The first line of every key, then the second, and so on through the values.
  constexpr int stage_bytes(int bytes) const {
    return tiles(bytes) * kTileKeys * lines(bytes) * kLineBytes;
  }
  constexpr int producers(int bytes) const { return smaller(tiles(bytes), 4); }
  // Only blocks of at most eight warps can have more than 168 registers for each thread.
  constexpr bool has_large_warps(int bytes) const {
    return !uses_wgmma() && (is_latent() || size * unit_rows * bytes > 2048 * halves);
  }
  constexpr int most_units(int bytes) const {
    if (has_large_warps(bytes)) return 4;
    return unit_rows == 8 && halves == 1 ? tiles(bytes) : kMostConsumers / unit_warps();
  }
  // A row's sums, its largest logit and its total weight. The padding spreads rows over the banks.
  constexpr int result_pitch() const { return 4 * (value_size + 4); }
  // What consumers exchange: results, or else the weights that one warpgroup hands to the other.
  constexpr int exchanged_bytes(int rows) const {
    return uses_wgmma() ? (halves - 1) * 128 * 80 : rows * result_pitch();
  }
};

inline constexpr DecodeShape kWarpShapes[] = {{64, 64, 8},    {64, 64, 16},     {128, 128, 8},
                                              {128, 128, 16}, {256, 256, 8, 2}, {576, 512, 8}};
inline constexpr DecodeShape kWarpgroupShapes[] = {
    {64, 64, 64}, {128, 128, 64}, {256, 256, 64, 2}, {576, 512, 64, 2}};

// Rows from `first` to `end` of one sequence, whose tokens begin at `outer`, `first_token`.
struct Rows {
  int32_t outer, first_token;
  int32_t first, end;
};

// Says that a team began within a job. The job's parts are those of neighbouring teams.
struct alignas(16) Cut {
  Rows rows;
  int32_t first_team, parts;  // no parts if it did not
};

// Byte offsets in a block's shared memory, which begins with the stages.
struct DecodeMemory {
  int32_t stages;
  int32_t queries, results;  // if they overlap, a job's queries wait for the end of the one before
  int32_t masks, job, factors, barriers;
};

// Strides in bytes.
struct CacheRows {
  const char* data;
  uint32_t page_stride, slot_stride;
  int64_t head_stride, col_stride;
  int32_t bytes;
};

struct DecodeParams {
  int32_t group;  // query heads for each KV head
  int32_t teams, team_size;
  int32_t block_rows, team_rows;
  int32_t consumers;  // warps
  int32_t key_shift;  // of the units that share out a stage's tiles; the others share out the rows
  int32_t result_rows;  // that each unit may have
  int32_t value_quads;
  int32_t least_stretch;                               // in tiles
  float softcap;                                       // in powers of two
  int32_t sequences, tokens, pages, capacity, window;  // `tokens` is `Sequences::tokens_each`
  Divisor by_group, by_page_size, by_kv_heads, by_team_size, by_team_rows, by_teams, by_value_quads;
  bool has_whole_vectors, writes_quads, starts_early, reads_once;
  DecodeMemory memory;
  CacheRows keys, values;

  // Without cuts, each team takes one sequence.
  Cut* cuts;
  // [teams, 2, team size, block rows]: of the job that a team continues, and of one that it leaves.
  float* part_lses;  // in powers of two
  float4* part_values;

  PagedAttentionProblem problem;

  GK_HOST_DEVICE uint32_t part_row(int team, bool starts_job, int member, int row) const {
    return ((2 * team + starts_job) * team_size + member) * block_rows + row;
  }
};

}  // namespace gk::cuda
