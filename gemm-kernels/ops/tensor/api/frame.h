// What the toolkit's entry points share: sets of types, axes, and laying views over one shape.
#pragma once

#include "abi/entry.h"
#include "abi/overlap.h"
#include "ops/tensor/problem.h"

namespace gk::api::toolkit {

using namespace gk::tensor;

inline constexpr Types kReals = kPlainFloats | DType::f64;
inline constexpr Types kWholes = kByteIntegers | DType::i16 | kIndexTypes;
inline constexpr Types kComputable = kReals | kWholes | DType::boolean;
inline constexpr Types kStorable = kComputable | kFp8;

// The types that may stand beside this one in a call.
constexpr Types beside(DType type) { return kPlainFloats.has(type) ? kPlainFloats : Types(type); }

using Axes = uint32_t;  // bit i stands for axis i
constexpr bool has_axis(Axes axes, int axis) { return axes >> axis & 1; }

// A tensor with no axes counts as one with a single axis, as in torch.
int read_axis(int32_t axis, const View& x);
Axes read_axes(uint32_t axes, const View& x);

// These pass an absent view.
void require_like(const View& view, const View& model);  // in shape
void require_broadcast(const View& view, const View& model);
// Like `require_writable`, but `output` may also be the very same view as an input.
void require_writable_in_place(const View& output, std::initializer_list<const View*> inputs);

// A result for each line of `x`, given with or without its reduced axes, as a view that has them.
View for_each_line(const View& view, const View& x, Axes axes);

// The tensors of one problem, each broadcast to one shape.
class Frame {
 public:
  explicit Frame(const Shape& shape);

  // An absent input stands for `number`.
  Frame& with(int slot, const View& view, double number = 0);
  Frame& with_number(int slot, const Elements& number);
  Frame& with_positions(Axes axes);

  Space space(Axes axes, int leading_slot) const;
  ElementwiseProblem elementwise(Op op, int operands, Arithmetic arithmetic) const;
  LineProblem lines(const LineSettings& settings, Axes axes) const;

 private:
  int rank_;
  Axis axes_[GK_MAX_RANK];
  Elements slots_[kSlots];
};

// Casts `from`, broadcast, to `to`.
ElementwiseProblem cast_problem(View from, View to);

}  // namespace gk::api::toolkit
