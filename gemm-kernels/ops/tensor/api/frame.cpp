#include "ops/tensor/api/frame.h"

#include <algorithm>

namespace gk::api::toolkit {

static_assert(Space::kMostAxes == GK_MAX_RANK);

int read_axis(int32_t axis, const View& x) {
  const int rank = larger(x.shape.rank, 1);
  if (axis < -rank || axis >= rank) {
    bad_value("the axis (dim) is ", axis, ", but must be ", -rank, " to ", rank - 1, ", since ",
              x.name, " has shape ", x.shape.text());
  }
  return axis < 0 ? axis + rank : axis;
}

Axes read_axes(uint32_t axes, const View& x) {
  if (axes >> larger(x.shape.rank, 1) != 0) {
    bad_value("axes is ", axes, ", but may have a bit only for each axis of ", x.name,
              ", whose shape is ", x.shape.text());
  }
  return axes;
}

void require_like(const View& view, const View& model) {
  require_shape(view, model.shape, "the same shape", {&model});
}

void require_broadcast(const View& view, const View& model) {
  bool fits = view.shape.rank <= model.shape.rank;
  for (int axis = 0; axis < view.shape.rank; ++axis) {
    fits &= view.shape.last(axis) == 1 || view.shape.last(axis) == model.shape.last(axis);
  }
  if (fits) return;
  bad_value(view.name, " has shape ", view.shape.text(), ", but must broadcast to ", model.name,
            "'s shape, ", model.shape.text());
}

void require_writable_in_place(const View& output, std::initializer_list<const View*> inputs) {
  require_writable(output, {});
  for (const View* input : inputs) {
    if (input->present() && !same_view(output, *input)) require_writable(output, {input});
  }
}

View for_each_line(const View& view, const View& x, Axes axes) {
  if (!view.present()) return view;
  Shape with_ones = x.shape, without;
  View spread = view;
  for (int axis = 0; axis < x.shape.rank; ++axis) {
    spread.strides[axis] = 0;
    if (has_axis(axes, axis)) {
      with_ones.sizes[axis] = 1;
    } else {
      if (without.rank < view.shape.rank) spread.strides[axis] = view.strides[without.rank];
      without.sizes[without.rank++] = x.shape.sizes[axis];
    }
  }
  if (view.shape == with_ones) return view;
  const Shape& wanted = view.shape.rank == x.shape.rank ? with_ones : without;
  require_shape(view, wanted, "one element for each line", {&x});
  spread.shape = with_ones;
  return spread;
}

Frame::Frame(const Shape& shape) : rank_(shape.rank) {
  for (int axis = 0; axis < rank_; ++axis) axes_[axis].size = shape.sizes[axis];
}

Frame& Frame::with(int slot, const View& view, double number) {
  slots_[slot] = {reinterpret_cast<void*>(view.address), view.type, number};
  for (int axis = 0; axis < rank_; ++axis)
    axes_[axis].strides.of[slot] = view.stride(rank_ - 1 - axis);
  return *this;
}

Frame& Frame::with_number(int slot, const Elements& number) {
  slots_[slot] = number;
  return *this;
}

Frame& Frame::with_positions(Axes axes) {
  int64_t stride = 1;
  for (int axis = rank_ - 1; axis >= 0; --axis) {
    if (!has_axis(axes, axis)) continue;
    axes_[axis].strides.of[kPosition] = stride;
    stride *= axes_[axis].size;
  }
  return *this;
}

Space Frame::space(Axes axes, int leading_slot) const {
  Space space;
  for (int axis = rank_ - 1; axis >= 0; --axis) {
    if (has_axis(axes, axis)) space.append(axes_[axis]);
  }
  space.simplify(leading_slot);
  return space;
}

ElementwiseProblem Frame::elementwise(Op op, int operands, Arithmetic arithmetic) const {
  ElementwiseProblem problem{op, operands, arithmetic, {}, {}, space(~Axes{0}, kOut)};
  std::copy_n(slots_, kSlots, problem.slots);
  return problem;
}

LineProblem Frame::lines(const LineSettings& settings, Axes axes) const {
  LineProblem problem{settings, arithmetic_of(slots_[0].type), {}, space(~axes, 0), space(axes, 0)};
  std::copy_n(slots_, kSlots, problem.slots);
  problem.settings.length = problem.reduced.count();
  return problem;
}

ElementwiseProblem cast_problem(View from, View to) {
  if (from.type == to.type && is_fp8(to.type)) from.type = to.type = DType::u8;  // no rounding
  Frame frame(to.shape);
  return frame.with(0, from).with(kOut, to).elementwise(Op::cast, 1, arithmetic_of(from.type));
}

}  // namespace gk::api::toolkit
