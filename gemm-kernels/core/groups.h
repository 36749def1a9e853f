#pragma once

#include "core/matrix.h"

namespace gk {

// Which rows of `a` meet which batch of `b`. The indices are on the device and may be wrong.
struct Groups {
  static constexpr int kBlockAlongK = 128;

  enum class Kind : int32_t {
    none,     // a, b and out have the same number of batches, and each meets its like
    offsets,  // a is [1, T, K]; group g ends at clamp(max(indices[0..g]), 0, T)
    masked,   // a and out have a batch per group, with clamp(indices[g], 0, rows) rows in use
    // a and b have one batch, and out has one per group. Group g sums over the 128-element blocks
    // of K from indices[g - 1] (0 for the first) to indices[g], both clamped to the blocks that
    // exist. Where that is no block, the sum is zero.
    along_k,
  };
  Kind kind = Kind::none;
  Matrix indices;             // [1, 1, G], i32 or i64
  bool zero_unused = false;   // write zeros to the rows of `out` that no group holds
  int64_t expected_rows = 0;  // per group, a hint for the planner; 0 if unknown
  bool are_experts = false;   // `b` is too large to copy, even where that would be faster
};

// Whether the groups share out rows, which takes a tile table.
GK_HOST_DEVICE bool has_row_groups(const Groups& groups) {
  return groups.kind == Groups::Kind::offsets || groups.kind == Groups::Kind::masked;
}

}  // namespace gk
