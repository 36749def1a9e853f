// The row tiles of a grouped product. A small kernel writes them, so the product reads no offsets.
#pragma once

#include "core/common.h"

namespace gk {

// A product may read its schedule before it waits for its predecessor, and until then L1 may hold
// what an earlier call kept at this address.
template <class Value>
GK_HOST_DEVICE Value read_from_l2(const Value* address) {
#ifdef __CUDA_ARCH__
  return __ldcg(address);
#else
  return *address;
#endif
}

// Neighbouring row tiles of one group, which take each column tile together and so share it in L2.
struct alignas(16) Band {
  int32_t group;
  int32_t first_row;   // in `a`; in the masked layout, within the group's batch
  int32_t rows;        // of the whole band; 0 marks an entry past the last tile
  int32_t first_tile;  // the index of the band's first entry
};

// Rows that each name their group, and have a tile to themselves. They need no table.
struct LoneRows {
  const void* groups = nullptr;
  int64_t stride = 0;
  int32_t group_count = 0;
  bool are_64bit = false;

  GK_HOST_DEVICE bool names_group(uint32_t row) const { return read(row) < uint64_t(group_count); }

  // A row that names no group joins the first.
  GK_HOST_DEVICE Band band(uint32_t row) const {
    const uint64_t group = read(row);
    return {group < uint64_t(group_count) ? int32_t(group) : 0, int32_t(row), 1, int32_t(row)};
  }

 private:
  GK_HOST_DEVICE uint64_t read(uint32_t row) const {
    return are_64bit ? read_from_l2(static_cast<const long long*>(groups) + row * stride)
                     : read_from_l2(static_cast<const int32_t*>(groups) + row * stride);
  }
};

// One entry per row tile, holding that tile's band. All `capacity` entries are written.
struct TileTable {
  Band* bands = nullptr;
  int32_t capacity = 0;
  int32_t tile_rows = 0;
  int32_t band_tiles = 0;
  uint32_t* claims = nullptr;  // if any: counts the tiles that blocks have claimed, from zero

  GK_HOST_DEVICE int32_t tiles_of(int32_t rows) const { return ceil_div(rows, tile_rows); }

  GK_HOST_DEVICE Band read(uint32_t entry) const {
#ifdef __CUDA_ARCH__
    const int4 band = read_from_l2(reinterpret_cast<const int4*>(bands + entry));
    return {band.x, band.y, band.z, band.w};
#else
    return bands[entry];
#endif
  }

  // The entry of a group's `tile`th tile, where the group's entries begin at `first_tile`.
  GK_HOST_DEVICE Band entry(int32_t group, int32_t first_row, int32_t rows, int32_t first_tile,
                            int32_t tile) const {
    const int32_t tiles_before = tile - tile % band_tiles;
    const int32_t rows_before = tiles_before * tile_rows;
    return {group, first_row + rows_before, smaller(rows - rows_before, band_tiles * tile_rows),
            first_tile + tiles_before};
  }
};

}  // namespace gk
