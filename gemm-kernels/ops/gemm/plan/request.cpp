#include "ops/gemm/plan/request.h"

#include <algorithm>
#include <limits>

namespace gk::plan {
namespace {

constexpr int kBandRows = 2048;
constexpr int64_t kBytesKeptInL2 = 16 << 20;

int64_t row_tile_bound(const Request& request, int tile_rows) {
  const int64_t tiles = ceil_div<int64_t>(request.m, tile_rows);
  if (request.groups == 0) return tiles;
  if (request.masked) return tiles * request.groups;
  return std::min<int64_t>(request.m, tiles + request.groups - 1);
}

// Weights that stay in L2 by themselves need no tall band, and then the tokens stream through once.
int band_tiles_for(const Request& request, int tile_rows) {
  if (request.groups) return ceil_div(kBandRows, tile_rows);
  const int64_t weight_bytes = int64_t{request.n} * request.k * size_of(request.weight_type);
  const int rows =
      weight_bytes <= kBytesKeptInL2 && request.m > request.n ? kBandRows / 4 : kBandRows;
  return ceil_div(ceil_div(request.m, tile_rows), ceil_div(request.m, rows + rows / 4));
}

}  // namespace

int k_blocks_of(const Request& request, int depth) {
  return int(
      ceil_div<int64_t>(int64_t{request.k} * size_of(request.token_type), depth * kStageBytesOfK));
}

std::optional<Schedule> schedule_for(const Request& request, const Tiles& tiles) {
  Schedule schedule = {};
  schedule.rows = request.m;
  schedule.block_rows = tiles.tokens;
  schedule.block_cols = tiles.columns;
  schedule.k_blocks = k_blocks_of(request, tiles.depth);
  schedule.splits = tiles.splits;
  schedule.pairing = tiles.pairing;
  schedule.col_items =
      ceil_div(request.n, tiles.columns * (tiles.pairing == Pairing::tokens ? 2 : 1));
  TileTable& table = schedule.table;
  table.tile_rows = tiles.tokens * (tiles.pairing == Pairing::weights ? 2 : 1);
  const int64_t row_tiles = row_tile_bound(request, table.tile_rows);
  const int k_groups = std::max(request.k_groups, 1);
  const int cluster = tiles.pairing == Pairing::none ? tiles.splits : 2;
  if (double(row_tiles) * schedule.col_items * k_groups * cluster >
      std::numeric_limits<int32_t>::max())
    return std::nullopt;
  schedule.items = row_tiles * schedule.col_items * k_groups;
  schedule.batched = request.batched;
  table.capacity = int32_t(request.batched ? row_tiles / request.groups : row_tiles);
  table.band_tiles =
      tiles.band_tiles > 0 ? tiles.band_tiles : band_tiles_for(request, table.tile_rows);
  schedule.prepare_divisors();
  return schedule;
}

}  // namespace gk::plan
