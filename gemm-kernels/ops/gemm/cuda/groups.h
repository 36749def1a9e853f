#pragma once

#include "core/call.h"
#include "device/tile_table.h"
#include "ops/gemm/problem.h"

namespace gk::cuda {

// Fills `table` from `groups`, and zeroes the rows of `out` that no group holds if they ask for it.
void lay_out_groups(const Groups& groups, const Matrix& out, const TileTable& table,
                    const Call& call);

}  // namespace gk::cuda
