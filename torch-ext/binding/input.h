// An operand that an op reads, as the C ABI takes it. Packed data arrives as a tensor of bytes.
#pragma once

#include "views.h"

namespace gk::binding {

// How a tensor's bytes hold packed elements. _quantize/packed.py writes it.
struct Packing {
  int64_t bits = 0;  // 0 if they are not packed

  gk_dtype type() const { return bits & 0xffff; }
  int per_byte() const { return bits >> 16 & 15; }
  int axis_from_end() const { return bits >> 20 & 1; }
  int padding() const { return bits >> 21 & 7; }  // unused elements at the end of that axis
  gk_dtype compute_type() const { return bits >> 24; }
};

class Input {
 public:
  Input(const View& data, const View& scale, Packing packing = {}, const View& zero_point = {},
        const View& order = {}, const View& global_scale = {})
      : data_(packing.bits == 0 ? data : in_elements(data, packing)),
        scale_(scale),
        zero_point_(zero_point),
        order_(order),
        global_scale_(global_scale),
        fields_{sizeof fields_,         data_, scale_, 0, 0, zero_point_, order_, global_scale_,
                packing.compute_type(), 0} {}
  Input(const Input&) = delete;

  operator const gk_operand*() const { return &fields_; }
  const View& data() const { return data_; }

 private:
  View in_elements(const View& bytes, Packing packing) {
    gk_tensor view = *static_cast<const gk_tensor*>(bytes);
    const int packed = view.rank - 1 - packing.axis_from_end();
    const bool has_bytes =
        view.dtype == GK_UINT8 || view.dtype == GK_INT8 || view.dtype == GK_FLOAT8_E4M3;
    if (!has_bytes || packed < 0 ||
        (view.sizes[packed] > 1 && view.strides[packed] != 1 &&
         std::count(view.sizes, view.sizes + view.rank, 0) == 0)) {
      raise("ValueError", "packed data must be bytes, with a stride of 1 along its packed axis");
    }
    for (int axis = 0; axis < view.rank; ++axis) {
      sizes_[axis] = view.sizes[axis];
      strides_[axis] = view.strides[axis] * packing.per_byte();
    }
    sizes_[packed] = sizes_[packed] * packing.per_byte() - packing.padding();
    strides_[packed] = 1;
    view.dtype = packing.type();
    view.sizes = sizes_;
    view.strides = strides_;
    return View(view);
  }

  int64_t sizes_[GK_MAX_RANK], strides_[GK_MAX_RANK];
  const View data_, scale_, zero_point_, order_, global_scale_;
  const gk_operand fields_;
};

}  // namespace gk::binding
