// Turns device-side group sizes, which may be wrong, into a tile table that stays in bounds.
#pragma once

#include "core/groups.h"
#include "core/matrix.h"
#include "device/collective.cuh"
#include "device/tile_table.h"

namespace gk::cuda {

inline constexpr int kTableThreads = 256;

// A group's offset or count within [0, limit]; 0 past the last group.
GK_DEVICE int clamped_index(const Matrix& indices, int64_t group, int64_t limit) {
  if (group >= indices.cols) return 0;
  return smaller(larger<int64_t>(load_index(indices, 0, group), 0), limit);
}

struct RowSpan {
  int first, rows;
};

// Takes the groups' ends in order. An end that falls makes an empty group.
class SpansFromEnds {
 public:
  GK_DEVICE RowSpan next(int end) {
    const int first = ends_.before(end);
    return {first, larger(end - first, 0)};
  }

 private:
  BlockScan<kTableThreads, Max> ends_;
};

// The work of one block of kTableThreads. All its threads call `span_of(group)` together, on rising
// runs of groups, so it may scan. It gives no rows to a group past the last.
template <class SpanOf>
GK_DEVICE void write_tile_table(const TileTable& table, int groups, SpanOf span_of) {
  __shared__ int first_tiles[kTableThreads];
  __shared__ RowSpan spans[kTableThreads];
  BlockScan<kTableThreads, Sum> tiles;
  if (table.claims && threadIdx.x == 0) *table.claims = 0;
  for (int first_group = 0; first_group < groups; first_group += kTableThreads) {
    const int group = first_group + threadIdx.x, first_entry = tiles.total;
    const RowSpan span = span_of(group);
    const int first_tile = tiles.before(table.tiles_of(span.rows));
    first_tiles[threadIdx.x] = first_tile;
    spans[threadIdx.x] = span;
    if (!__syncthreads_or(span.rows > table.tile_rows)) {
      if (span.rows > 0) table.bands[first_tile] = {group, span.first, span.rows, first_tile};
      continue;
    }
// One group may hold every tile, so the threads share out entries and search for their groups.
#pragma unroll 1
    for (int entry = first_entry + threadIdx.x; entry < tiles.total; entry += kTableThreads) {
      int owner = 0;
#pragma unroll
      for (int step = kTableThreads / 2; step > 0; step /= 2) {
        if (first_tiles[owner + step] <= entry) owner += step;
      }
      table.bands[entry] = table.entry(first_group + owner, spans[owner].first, spans[owner].rows,
                                       first_tiles[owner], entry - first_tiles[owner]);
    }
  }
#pragma unroll 1
  for (int entry = tiles.total + threadIdx.x; entry < table.capacity; entry += kTableThreads) {
    table.bands[entry] = {0, 0, 0, entry};
  }
}

}  // namespace gk::cuda
