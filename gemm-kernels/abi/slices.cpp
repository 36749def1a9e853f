#include "abi/slices.h"

#include <algorithm>
#include <utility>

namespace gk::api {

Slices::Slices(std::initializer_list<const View*> views, const OperandView* scaled,
               bool use_batches)
    : scaled_(scaled) {
  for (const View* view : views) {
    if (view->present()) views_[view_count_++] = view;
  }
  if (scaled != nullptr) {
    views_[view_count_++] = &scaled->data;
    if (scaled->scale.elements > 0) {
      scale_index_ = view_count_;
      views_[view_count_++] = &scaled->scale;
    }
  }

  rows_ = axis_at(1);
  if (scale_index_ >= 0 && rows_.size > 1) row_shift_ = scaled->row_shift;
  for (int from_end = 2; from_end < views_[0]->shape.rank; ++from_end) add(axis_at(from_end));

  // The longest axes go to the back end, to keep the slices few.
  const auto longest_loop = [this] {
    return std::max_element(loops_, loops_ + loop_count_,
                            [](const Axis& a, const Axis& b) { return a.size < b.size; });
  };
  const bool rows_may_share_bytes = scaled != nullptr && is_packed(scaled->data.type);
  if (loop_count_ > 0 && row_shift_ == 0 && !rows_may_share_bytes &&
      longest_loop()->size > rows_.size) {
    std::swap(*longest_loop(), rows_);
  }
  if (loop_count_ > 0 && use_batches) std::swap(*longest_loop(), batches_);
  for (int loop = 0; loop < loop_count_; ++loop) count_ *= loops_[loop].size;
}

Slices::Axis Slices::axis_at(int from_end) const {
  Axis axis{views_[0]->shape.last(from_end), {}};
  for (int view = 0; view < view_count_; ++view)
    axis.strides[view] = views_[view]->stride(from_end);
  return axis;
}

// Whether one step along `outer` lands where `inner` would go on, in every view.
bool Slices::continues(const Axis& inner, const Axis& outer, int scale_shift) const {
  for (int view = 0; view < view_count_; ++view) {
    if (inner.strides[view] == 0 && outer.strides[view] == 0) continue;
    const int shift = view == scale_index_ ? scale_shift : 0;
    const int64_t steps = inner.size >> shift;
    if (steps << shift != inner.size || outer.strides[view] != steps * inner.strides[view]) {
      return false;
    }
  }
  return true;
}

void Slices::add(const Axis& axis) {
  if (axis.size == 1) return;
  if (rows_.size == 1) {
    rows_ = axis;
  } else if (continues(rows_, axis, row_shift_)) {
    rows_.size *= axis.size;
  } else if (loop_count_ > 0 && continues(loops_[loop_count_ - 1], axis, 0)) {
    loops_[loop_count_ - 1].size *= axis.size;
  } else {
    loops_[loop_count_++] = axis;
  }
}

int64_t Slices::offset(int view, int64_t slice) const {
  int64_t offset = 0;
  for (int loop = 0; loop < loop_count_; ++loop) {
    offset += slice % loops_[loop].size * loops_[loop].strides[view];
    slice /= loops_[loop].size;
  }
  return offset;
}

Matrix Slices::matrix(const View& view, int64_t slice) const {
  if (!view.present()) return {};
  const int index = std::find(views_, views_ + view_count_, &view) - views_;
  return with_dense_unit_axes({view.at(offset(index, slice)), view.type, batches_.size, rows_.size,
                               view.shape.last(), batches_.strides[index], rows_.strides[index],
                               view.stride(0)});
}

Operand Slices::operand(int64_t slice) const {
  Operand operand{matrix(scaled_->data, slice), {}};
  if (scale_index_ < 0) return operand;
  const View& scale = scaled_->scale;
  const int64_t row_stride = rows_.strides[scale_index_];
  operand.scales = {scale.at(offset(scale_index_, slice)),
                    scale.type,
                    row_stride == 0 ? kWholeAxis : row_shift_,
                    scaled_->col_shift,
                    batches_.strides[scale_index_],
                    row_stride,
                    scale.stride(0)};
  return operand;
}

}  // namespace gk::api
