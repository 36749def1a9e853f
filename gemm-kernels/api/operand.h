// Data with its scales. This is the one place where a scale's shape becomes a block.
#pragma once

#include "api/view.h"

namespace gk::api {

struct OperandNames {
  const char* data;
  const char* scale;
};

struct OperandView {
  View data, scale;
  int32_t stated_rows = 0, stated_cols = 0;            // the caller's block; 0 if left to us
  int row_shift = kWholeAxis, col_shift = kWholeAxis;  // set by `find_block`

  // Checks that the scale fits data of this shape.
  void find_block(const Shape& values);
  void find_block() { find_block(data.shape); }

  // The last three axes.
  Operand operand() const;
};

// Leaves `find_block` to the caller, which checks the data's shape first.
OperandView read_operand(Reader& reader, OperandNames names, const gk_operand* given,
                         Types data_types = kFloats, Types scale_types = kScaleTypes);

// Two sides of a product are both FP8, or have one plain type.
void require_matching_types(const View& second, const View& first);

}  // namespace gk::api
