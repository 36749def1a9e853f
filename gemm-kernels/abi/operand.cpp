#include "abi/operand.h"

#include <span>

#include "abi/sized_struct.h"

namespace gk::api {
namespace {

constexpr int kNoFit = -1;

using Shifts = std::span<const int>;

// log2 of the blocks that data of this type may have.
Shifts shifts_for(DType type) {
  static constexpr int kUsual[] = {0, 5, 6, 7}, kOfPackedWeights[] = {0, 4, 5, 6, 7};
  return is_packed_weight(type) ? Shifts(kOfPackedWeights) : Shifts(kUsual);
}

int32_t read_block(const View& data, const char* field, int32_t block) {
  if (block == 0 || block == GK_WHOLE_AXIS) return block;
  for (const int shift : shifts_for(data.type)) {
    if (block == 1 << shift) return block;
  }
  bad_value(data.name, " has ", field, " ", block, ", but a block must be 1, ",
            is_packed_weight(data.type) ? "16, " : "", "32, 64, 128 or the whole axis");
}

int64_t blocks_along(int64_t size, int shift) {
  return (size + (int64_t{1} << shift) - 1) >> shift;
}

// Two blocks give the same count only if it is 0 or 1, and then they mean the same.
int shift_for(int64_t size, int64_t count, int32_t stated, Shifts shifts) {
  if (size == 0 && count <= 1) return kWholeAxis;
  if (count == 1 && (stated == 0 || stated == GK_WHOLE_AXIS)) return kWholeAxis;
  for (const int shift : shifts) {
    if ((stated == 0 || stated == 1 << shift) && blocks_along(size, shift) == count) {
      return count == 1 ? kWholeAxis : shift;
    }
  }
  return kNoFit;
}

std::string counts_for(int64_t size, int32_t stated, Shifts shifts) {
  if (stated == GK_WHOLE_AXIS) return "1";
  if (stated != 0) return text(ceil_div<int64_t>(size, stated));
  std::string list;
  for (const int shift : shifts) {
    const int64_t count = blocks_along(size, shift);
    if (count > 1) list += text(count, " (block ", 1 << shift, "), ");
  }
  return list.empty() ? "1" : list + "or 1";
}

[[noreturn]] void bad_scale(const OperandView& operand, const Shape& values) {
  const Shifts shifts = shifts_for(operand.data.type);
  std::string advice = text("it needs ", values.rank, values.rank == 1 ? " axis" : " axes");
  if (values.rank > 2) advice += ", with the data's leading sizes";
  if (values.rank > 1)
    advice += "; along the rows " + counts_for(values.last(1), operand.stated_rows, shifts);
  advice += "; along the last axis " + counts_for(values.last(0), operand.stated_cols, shifts);
  bad_value(operand.scale.name, " has shape ", operand.scale.shape.text(),
            ", which does not fit data of shape ", values.text(),
            ". Unless it is a single element, ", advice);
}

void read_packing(Reader& reader, OperandNames names, const gk_operand& fields,
                  OperandView& operand) {
  const View& data = operand.data;
  if (names.order == nullptr || !is_packed_weight(data.type)) {
    bad_type(names.data, " has dtype ", name_of(data.type), " and ",
             fields.zero_point ? "a zero_point"
             : fields.order    ? "an order"
                               : "a global_scale",
             ", but only packed weights take one");
  }
  operand.zero_point = reader.optional(names.zero_point, fields.zero_point, DType::u8);
  operand.order = reader.optional(names.order, fields.order, DType::i32);
  operand.global_scale = reader.optional(names.global_scale, fields.global_scale, DType::f32);
  if (!operand.zero_point.present()) return;
  if (data.type != DType::u4 && data.type != DType::packed_u8) {
    bad_type(names.data, " has dtype ", name_of(data.type), " and a zero_point, but only uint4 ",
             "and packed uint8 take one");
  }
  if (!operand.scale.present()) bad_value(names.zero_point, " needs ", names.scale, " beside it");
}

bool read_compute_type(OperandNames names, const gk_operand& fields, const View& data) {
  if (fields.compute_dtype == 0) return false;
  if (fields.compute_dtype != GK_FLOAT8_E4M3) {
    bad_type(names.data, " has compute_dtype ", fields.compute_dtype,
             ", but that must be 0 or GK_FLOAT8_E4M3");
  }
  if (names.order == nullptr || !is_four_bit(data.type)) {
    bad_type(names.data, " has dtype ", name_of(data.type),
             " and a compute_dtype, but only 4-bit weights take one");
  }
  return true;
}

void require_packing_shapes(const OperandView& operand) {
  const Shape& shape = operand.data.shape;
  if (shape.rank != 2)
    require_rank(operand.data, 3, "[N, K] or [G, N, K], with zero_point, order or global_scale");
  require_shape(operand.zero_point, operand.scale.shape, "the scale's shape", {&operand.scale});
  const bool stacked = shape.rank == 3;
  require_shape(operand.order, stacked ? Shape{shape.sizes[0], shape.last()} : Shape{shape.last()},
                stacked ? "[G, K]" : "[K]", {&operand.data});
}

// Scales for each row or matrix may come without their last axes, of size 1.
void restore_unit_axes(View& terms, const Shape& values) {
  Shape& shape = terms.shape;
  const int missing = values.rank - shape.rank;
  if (!terms.present() || terms.elements == 1 || missing < 1 || missing > 2) return;
  for (int axis = 0; axis < shape.rank; ++axis) {
    const bool covers_all_rows = axis == values.rank - 2 && shape.sizes[axis] == 1;
    if (shape.sizes[axis] != values.sizes[axis] && !covers_all_rows) return;
  }
  for (; shape.rank < values.rank; ++shape.rank) {
    shape.sizes[shape.rank] = 1;
    terms.strides[shape.rank] = 0;
  }
}

void require_global_scale_shape(const View& scale, const Shape& values) {
  if (!scale.present() || scale.elements == 1) return;
  Shape for_rows = values.with_last(1), for_matrices = for_rows;
  for_matrices.sizes[values.rank - 2] = 1;
  if (scale.shape == for_rows || scale.shape == for_matrices) return;
  bad_value(scale.name, " has shape ", scale.shape.text(), ", but must be a single element, ",
            for_matrices.text(), " or ", for_rows.text(), ", for data of shape ", values.text());
}

Scales scales_of(const View& view, int row_shift, int col_shift) {
  // Empty data may have an empty scale, which a back end must not read.
  if (view.elements == 0) return {};
  return {view.at(0),     view.type,      row_shift,     col_shift,
          view.stride(2), view.stride(1), view.stride(0)};
}

}  // namespace

void OperandView::find_block(const Shape& values) {
  if (has_packing()) {
    require_packing_shapes(*this);
    restore_unit_axes(global_scale, values);
    require_global_scale_shape(global_scale, values);
  }
  if (!scale.present()) return;
  restore_unit_axes(scale, values);
  restore_unit_axes(zero_point, values);
  if (scale.elements != 1) {
    if (scale.shape.rank != values.rank) bad_scale(*this, values);
    for (int from_end = 2; from_end < values.rank; ++from_end) {
      if (scale.shape.last(from_end) != values.last(from_end)) bad_scale(*this, values);
    }
  }
  const Shifts shifts = shifts_for(data.type);
  row_shift = shift_for(values.last(1), scale.shape.last(1), stated_rows, shifts);
  col_shift = shift_for(values.last(0), scale.shape.last(0), stated_cols, shifts);
  if (row_shift == kNoFit || col_shift == kNoFit) bad_scale(*this, values);
}

Operand OperandView::operand() const {
  return {data.matrix(), scales_of(scale, row_shift, col_shift)};
}

Packing OperandView::packing() const {
  return {scales_of(zero_point, row_shift, col_shift), order.row_per_batch(),
          scales_of(global_scale, 0, kWholeAxis), in_fp8};
}

OperandView read_operand(Reader& reader, OperandNames names, const gk_operand* given,
                         Types data_types, Types scale_types) {
  const gk_operand fields = read_struct(names.data, given);
  const View data = reader.required(names.data, fields.data, data_types);
  if (names.order && is_packed_weight(data.type)) scale_types = scale_types | DType::e4m3;
  OperandView operand{data, reader.optional(names.scale, fields.scale, scale_types),
                      read_block(data, "block_rows", fields.block_rows),
                      read_block(data, "block_cols", fields.block_cols)};
  if (operand.scale.present() && (kPlainFloats | DType::b1).has(operand.data.type)) {
    bad_type(names.data, " has dtype ", name_of(operand.data.type),
             " and a scale, but only 8-bit and 4-bit data takes one");
  }
  if (fields.zero_point || fields.order || fields.global_scale)
    read_packing(reader, names, fields, operand);
  require_unused(fields.reserved);
  operand.in_fp8 = read_compute_type(names, fields, data);
  return operand;
}

void require_matching_types(const View& second, const View& first) {
  const auto are = [&](Types firsts, Types seconds) {
    return firsts.has(first.type) && seconds.has(second.type);
  };
  if (second.type == first.type || are(kFp8, kFp8) || are(kIntegers, kIntegers) ||
      are(kPlainFloats, kPackedWeights)) {
    return;
  }
  bad_type(second.name, " has dtype ", name_of(second.type), " and ", first.name, " has ",
           name_of(first.type),
           ", but they must both be FP8, both be integers or have the same dtype",
           is_packed_weight(second.type) ? "; packed weights go with plain floats" : "");
}

void require_compute_type(const OperandView& weights, const View& x) {
  if (!weights.in_fp8) return;
  if (x.type != DType::f16 && x.type != DType::bf16) {
    bad_type(x.name, " has dtype ", name_of(x.type),
             ", but with compute_dtype and 4-bit weights it must be float16 or bfloat16");
  }
  if (weights.data.elements > 0 &&
      (weights.col_shift < 4 || !has_rows_of_bytes(weights.data.matrix()))) {
    bad_value(weights.data.name,
              " must be packed along K, with a scale for each 16 or more columns, to take a "
              "compute_dtype");
  }
}

Types result_types(const View& a) {
  return is_integer(a.type) ? kFloats | kByteIntegers | DType::i32 : kFloats;
}

Types bias_types(const View& a) {
  return is_integer(a.type) ? kPlainFloats | DType::i32 : kPlainFloats;
}

void require_product_types(const OperandView& a, const OperandView& b, const View& out) {
  require_matching_types(b.data, a.data);
  if (!is_integer(a.data.type)) return;
  for (const View* part : {&b.zero_point, &b.order, &b.global_scale}) {
    if (!part->present()) continue;
    bad_type(part->name, " is given, so a must be plain floats, but it has dtype ",
             name_of(a.data.type));
  }
  if (b.scale.type == DType::e4m3) {
    bad_type(b.scale.name, " has dtype ", name_of(b.scale.type),
             ", so a must be plain floats, but it has dtype ", name_of(a.data.type));
  }
  for (const View* scale : {&a.scale, &b.scale}) {
    if (out.type != DType::i32 || !scale->present()) continue;
    bad_type("out has dtype int32, which is for exact sums, but ", scale->name,
             " is given; leave the scales out, or ask for floats or 8 bits");
  }
}

}  // namespace gk::api
