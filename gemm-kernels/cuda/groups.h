#pragma once

#include "core/call.h"
#include "core/problem.h"
#include "schedule/tile_table.h"

namespace gk::cuda {

// Whether the groups share out rows, which takes a tile table.
GK_HOST_DEVICE bool has_row_groups(const Groups& groups) {
  return groups.kind == Groups::Kind::offsets || groups.kind == Groups::Kind::masked;
}

// Fills `table` from `groups`, and zeroes the rows of `out` that no group holds if they ask for it.
void lay_out_groups(const Groups& groups, const Matrix& out, const TileTable& table,
                    const Call& call);

}  // namespace gk::cuda
