// gk_index_select and gk_index_copy.
#include <optional>

#include "ops/tensor/api/frame.h"

namespace gk::api::toolkit {
namespace {

IndexProblem slices_of(const View& dense, View indexed, const View& index, int32_t given_axis,
                       bool scatters) {
  require_rows(indexed, "a tensor with an axis or more");
  if (index.shape.rank != 0) require_rank(index, 1, "[n]");
  const int axis = read_axis(given_axis, indexed);
  Shape shape = indexed.shape;
  shape.sizes[axis] = index.elements;
  require_shape(dense, shape, "a slice for each index", {&indexed, &index});

  const int64_t slices = indexed.shape.sizes[axis], slice_stride = indexed.strides[axis];
  indexed.strides[axis] = 0;
  Frame frame(shape);
  frame.with(IndexProblem::kDense, dense).with(IndexProblem::kIndexed, indexed);
  frame.with_positions(Axes{1} << axis);
  return {scatters,       dense.at(0), indexed.at(0), size_of(dense.type),
          index.matrix(), slices,      slice_stride,  frame.space(~Axes{0}, IndexProblem::kDense)};
}

class IndexSelect final : public Operation {
 public:
  explicit IndexSelect(const gk_index_select_args& args) {
    const View x = reader_.required("input", args.x, kStorable);
    const View index = reader_.required("index", args.index, kIndexTypes);
    const View out = reader_.required("out", args.out, x.type);
    require_unused(args.reserved);
    problem_ = slices_of(out, x, index, args.axis, false);
    require_writable(out, {&x, &index});
  }

  void solve(Call& call) const override {
    if (problem_.space.count() > 0) GK_BACKEND(call, copy_slices)(problem_, call);
  }

 private:
  IndexProblem problem_;
};

class IndexCopy final : public Operation {
 public:
  explicit IndexCopy(const gk_index_copy_args& args) {
    const View x = reader_.optional("input", args.x, kStorable);
    const View index = reader_.required("index", args.index, kIndexTypes);
    const View out = reader_.required("out", args.out, x.present() ? Types(x.type) : kStorable);
    const View source = reader_.required("source", args.source, out.type);
    require_unused(args.reserved);
    if (x.present()) require_like(out, x);
    problem_ = slices_of(source, out, index, args.axis, true);
    require_writable_in_place(out, {&x});
    require_writable(out, {&index, &source});
    if (x.elements > 0 && !same_view(x, out)) copy_ = cast_problem(x, out);
  }

  void solve(Call& call) const override {
    if (copy_) GK_BACKEND(call, elementwise)(*copy_, call);
    if (problem_.space.count() > 0) GK_BACKEND(call, copy_slices)(problem_, call);
  }

 private:
  std::optional<ElementwiseProblem> copy_;
  IndexProblem problem_;
};

}  // namespace
}  // namespace gk::api::toolkit

GK_DEFINE_ENTRY_POINTS(index_select, gk::api::toolkit::IndexSelect)
GK_DEFINE_ENTRY_POINTS(index_copy, gk::api::toolkit::IndexCopy)
