// Data with its scales. This is the one place where a scale's shape becomes a block.
#pragma once

#include "abi/view.h"

namespace gk::api {

struct OperandNames {
  const char* data;
  const char* scale;
  const char* zero_point = nullptr;  // these three only where packed weights may be given
  const char* order = nullptr;
  const char* global_scale = nullptr;
};

// The sides of a dense or grouped product.
inline constexpr OperandNames kANames = {"a", "a.scale"};
inline constexpr OperandNames kBNames = {"b", "b.scale", "b.zero_point", "b.order",
                                         "b.global_scale"};
inline constexpr Types kATypes = kFloats | kIntegers | DType::b1;
inline constexpr Types kBTypes = kATypes | kPackedWeights;
// The weights of `linear` and `moe`.
inline constexpr Types kWeightTypes = kFloats | DType::i8 | kPackedWeights;

struct OperandView {
  View data, scale;
  int32_t stated_rows = 0, stated_cols = 0;            // the caller's block; 0 if left to us
  int row_shift = kWholeAxis, col_shift = kWholeAxis;  // set by `find_block`

  View zero_point = {}, order = {}, global_scale = {};
  bool in_fp8 = false;

  // Checks that the scales, zero points and order fit data of this shape.
  void find_block(const Shape& values);
  void find_block() { find_block(data.shape); }

  // The last three axes.
  Operand operand() const;
  Packing packing() const;

  bool has_packing() const {
    return zero_point.present() || order.present() || global_scale.present();
  }
};

// Leaves `find_block` to the caller, which checks the data's shape first.
OperandView read_operand(Reader& reader, OperandNames names, const gk_operand* given,
                         Types data_types = kFloats, Types scale_types = kScaleTypes);

// Two sides of a product are both FP8, both integers, or have one type; or the second is packed
// weights and the first plain floats.
void require_matching_types(const View& second, const View& first);

// Of weights whose block is found, and the plain floats that they meet.
void require_compute_type(const OperandView& weights, const View& x);

// What a product's `out` and `c` may be, given its `a`; and its bias.
Types result_types(const View& a);
Types bias_types(const View& a);

// The rules that tie a dense or grouped product's operands to each other and to its result.
void require_product_types(const OperandView& a, const OperandView& b, const View& out);

}  // namespace gk::api
