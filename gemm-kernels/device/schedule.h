// Which block takes which tile and which part of K. Compiles for the host too, for the tests.
#pragma once

#include "core/divisor.h"
#include "device/tile_table.h"

namespace gk {

// What the two blocks of a cluster load once for both.
enum class Pairing : int32_t { none, weights, tokens };

struct Tile {
  int32_t group;
  int32_t row;
  int32_t rows;  // in use; not positive where a block only loads for its partner
  int32_t col;
  int32_t k_begin, k_end;  // in stages
};

// The ends of groups that lie along K, in units of `stages_each` stages. They may be wrong.
struct KEnds {
  const void* data;
  int64_t stride;
  int32_t stages_each;
  bool are_64bit;

  GK_HOST_DEVICE int32_t stage_of(int32_t group, int32_t stages) const {
    if (group < 0) return 0;
    const int64_t end = are_64bit ? static_cast<const int64_t*>(data)[group * stride]
                                  : static_cast<const int32_t*>(data)[group * stride];
    return smaller<int64_t>(smaller<int64_t>(larger<int64_t>(end, 0), stages) * stages_each,
                            stages);
  }
};

// Cluster c takes the work items c, c + clusters, and so on, unless it claims those after its
// first. An item is one tile, or two if paired.
struct Schedule {
  TileTable table;  // without `bands`, there is one group of `rows` rows
  int32_t rows;
  int32_t block_rows, block_cols;
  int32_t col_items, items;
  int32_t clusters;
  int32_t k_blocks, splits;
  Pairing pairing;
  Divisor by_col_items, by_band_tiles, by_tile_rows, by_splits, by_group_items;
  bool batched;        // all the tiles come once for each group
  LoneRows lone_rows;  // with `groups`, in place of the table's bands
  KEnds k_ends;        // with `data`, likewise

  void prepare_divisors() {
    by_col_items = Divisor(col_items);
    by_band_tiles = Divisor(table.band_tiles);
    by_tile_rows = Divisor(table.tile_rows);
    by_splits = Divisor(splits);
    by_group_items = Divisor(table.capacity * col_items);
  }

  GK_HOST_DEVICE Band dense_band(uint32_t entry) const {
    const int32_t first_tile = entry - by_band_tiles.remainder(entry);
    const int32_t first_row = first_tile * table.tile_rows;
    return {0, first_row, smaller(rows - first_row, table.band_tiles * table.tile_rows),
            first_tile};
  }

  GK_HOST_DEVICE void set_k_range(Tile& tile, int32_t rank) const {
    tile.k_begin = 0, tile.k_end = k_blocks;
    if (k_ends.data) {
      tile.k_begin = k_ends.stage_of(tile.group - 1, k_blocks);
      tile.k_end = larger(tile.k_begin, k_ends.stage_of(tile.group, k_blocks));
    } else if (splits > 1) {
      tile.k_begin = by_splits.quotient(k_blocks * rank);
      tile.k_end = by_splits.quotient(k_blocks * (rank + 1));
    }
  }

  // All of the tile but its range of K. False once `item` is past the last one.
  GK_HOST_DEVICE bool find(uint32_t item, int32_t rank, Tile& tile) const {
    if (item >= uint32_t(items)) return false;
    const bool repeats = batched || k_ends.data;
    const int32_t k_group = repeats ? by_group_items.quotient(item) : 0;
    if (repeats) item = by_group_items.remainder(item);
    const uint32_t entry = by_col_items.quotient(item);
    const Band band = lone_rows.groups ? lone_rows.band(entry)
                      : table.bands    ? table.read(entry)
                                       : dense_band(entry);
    if (band.rows <= 0) return false;

    const uint32_t within = item - band.first_tile * col_items;
    const uint32_t band_tiles = by_tile_rows.quotient(band.rows + table.tile_rows - 1);
    uint32_t col_item = band_tiles == 1 ? within : by_band_tiles.quotient(within);
    if (band_tiles != 1 && band_tiles != uint32_t(table.band_tiles)) col_item = within / band_tiles;
    int32_t rows_before = (within - col_item * band_tiles) * table.tile_rows;
    if (pairing == Pairing::weights) rows_before += rank * block_rows;
    const int32_t col_tile = pairing == Pairing::tokens ? 2 * col_item + rank : col_item;
    tile.group = band.group + k_group;
    tile.row = band.first_row + rows_before;
    tile.rows = smaller(band.rows - rows_before, block_rows);
    tile.col = col_tile * block_cols;
    return true;
  }
};

}  // namespace gk
