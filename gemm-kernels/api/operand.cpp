#include "api/operand.h"

#include "api/sized_struct.h"

namespace gk::api {
namespace {

constexpr int kShifts[] = {0, 5, 6, 7};
constexpr int kNoFit = -1;

int32_t read_block(const char* name, const char* field, int32_t block) {
  if (block == 0 || block == GK_WHOLE_AXIS) return block;
  for (const int shift : kShifts) {
    if (block == 1 << shift) return block;
  }
  bad_value(name, " has ", field, " ", block,
            ", but a block must be 1, 32, 64, 128 or the whole axis");
}

int64_t blocks_along(int64_t size, int shift) {
  return (size + (int64_t{1} << shift) - 1) >> shift;
}

// Two blocks give the same count only if it is 0 or 1, and then they mean the same.
int shift_for(int64_t size, int64_t count, int32_t stated) {
  if (size == 0 && count <= 1) return kWholeAxis;
  if (count == 1 && (stated == 0 || stated == GK_WHOLE_AXIS)) return kWholeAxis;
  for (const int shift : kShifts) {
    if ((stated == 0 || stated == 1 << shift) && blocks_along(size, shift) == count) {
      return count == 1 ? kWholeAxis : shift;
    }
  }
  return kNoFit;
}

std::string counts_for(int64_t size, int32_t stated) {
  if (stated == GK_WHOLE_AXIS) return "1";
  if (stated != 0) return text(ceil_div<int64_t>(size, stated));
  std::string list;
  for (const int shift : kShifts) {
    const int64_t count = blocks_along(size, shift);
    if (count > 1) list += text(count, " (block ", 1 << shift, "), ");
  }
  return list.empty() ? "1" : list + "or 1";
}

[[noreturn]] void bad_scale(const OperandView& operand, const Shape& values) {
  std::string advice = text("it needs ", values.rank, values.rank == 1 ? " axis" : " axes");
  if (values.rank > 2) advice += ", with the data's leading sizes";
  if (values.rank > 1)
    advice += "; along the rows " + counts_for(values.last(1), operand.stated_rows);
  advice += "; along the last axis " + counts_for(values.last(0), operand.stated_cols);
  bad_value(operand.scale.name, " has shape ", operand.scale.shape.text(),
            ", which does not fit data of shape ", values.text(),
            ". Unless it is a single element, ", advice);
}

}  // namespace

void OperandView::find_block(const Shape& values) {
  if (!scale.present()) return;
  if (scale.elements != 1) {
    if (scale.shape.rank != values.rank) bad_scale(*this, values);
    for (int from_end = 2; from_end < values.rank; ++from_end) {
      if (scale.shape.last(from_end) != values.last(from_end)) bad_scale(*this, values);
    }
  }
  row_shift = shift_for(values.last(1), scale.shape.last(1), stated_rows);
  col_shift = shift_for(values.last(0), scale.shape.last(0), stated_cols);
  if (row_shift == kNoFit || col_shift == kNoFit) bad_scale(*this, values);
}

Operand OperandView::operand() const {
  // Empty data may have an empty scale, which a back end must not read.
  if (scale.elements == 0) return {data.matrix(), {}};
  return {data.matrix(),
          {scale.at(0), scale.type, row_shift, col_shift, scale.stride(2), scale.stride(1),
           scale.stride(0)}};
}

OperandView read_operand(Reader& reader, OperandNames names, const gk_operand* given,
                         Types data_types, Types scale_types) {
  const gk_operand fields = read_struct(names.data, given);
  OperandView operand{reader.required(names.data, fields.data, data_types),
                      reader.optional(names.scale, fields.scale, scale_types),
                      read_block(names.data, "block_rows", fields.block_rows),
                      read_block(names.data, "block_cols", fields.block_cols)};
  if (operand.scale.present() && !is_fp8(operand.data.type)) {
    bad_type(names.data, " has dtype ", name_of(operand.data.type),
             " and a scale, but only float8_e4m3fn and float8_e5m2 data takes one");
  }
  return operand;
}

void require_matching_types(const View& second, const View& first) {
  if (second.type == first.type || (is_fp8(first.type) && is_fp8(second.type))) return;
  bad_type(second.name, " has dtype ", name_of(second.type), " and ", first.name, " has ",
           name_of(first.type), ", but they must both be FP8 or have the same dtype");
}

}  // namespace gk::api
