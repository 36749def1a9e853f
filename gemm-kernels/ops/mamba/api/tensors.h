// What the entry points of state-space layers share: reading tensors, and ordering their axes.
#pragma once

#include "abi/entry.h"
#include "abi/overlap.h"
#include "ops/mamba/problem.h"

namespace gk::api {
inline namespace ssm {  // keeps these short names apart from other families' when linking

inline constexpr int kNoAxis = -1;

// `axes` names the view's axis for each of the array's. It may name some that the view lacks.
inline mamba::Array array_of(const View& view, std::array<int, 4> axes) {
  mamba::Array array;
  if (view.elements == 0) return array;
  array.data = view.at(0);
  array.type = view.type;
  const auto exists = [&](int axis) { return axis >= 0 && axis < view.shape.rank; };
  for (int i = 0; i < 4; ++i) array.strides[i] = exists(axes[i]) ? view.strides[axes[i]] : 0;
  array.in_chunks = exists(axes[3]) && array.has_chunks_along(3, view.shape.sizes[axes[3]]);
  return array;
}

inline mamba::Array array_of(const View& view) { return array_of(view, {0, 1, 2, 3}); }

// Splits the axis after `outer`, which the array lacks, into runs of `inner` elements.
inline mamba::Array split(mamba::Array array, int outer, int64_t inner) {
  array.strides[outer] = array.strides[outer + 1] * inner;
  array.in_chunks = array.in_chunks && array.has_chunks_along(3, outer == 2 ? inner : 8);
  return array;
}

// Reads a call's inputs, then its outputs, each of which must lie apart from all before it.
class Tensors {
 public:
  explicit Tensors(Reader& reader) : reader_(reader) {}

  const View& required(const char* name, const gk_tensor* tensor, Types types = kPlainFloats) {
    return views_[count_++] = reader_.required(name, tensor, types);
  }
  const View& optional(const char* name, const gk_tensor* tensor, Types types = kPlainFloats) {
    return views_[count_++] = reader_.optional(name, tensor, types);
  }

  // Of the view that was read last.
  const View& written(const View& view) const {
    require_writable(view, {});
    for (const View* other = views_; other != &view; ++other) {
      if (other->elements > 0) require_writable(view, {other});
    }
    return view;
  }

  // A tensor of the model's shape and type, which is there only if the model is.
  const View& like(const View& model, const char* name, const gk_tensor* tensor) {
    if (!model.present() && tensor != nullptr) {
      bad_value(name, " is given, but its input is not; pass NULL");
    }
    const View& view = model.present() ? required(name, tensor) : optional(name, tensor);
    require_shape(view, model.shape, "its input's shape", {&model});
    require_same_type(view, model);
    return view;
  }
  const View& result_like(const View& model, const char* name, const gk_tensor* tensor) {
    return written(like(model, name, tensor));
  }

 private:
  static constexpr int kMostTensors = 24;

  Reader& reader_;
  View views_[kMostTensors];
  int count_ = 0;
};

// `pool` has a state for each of x's rows, or any number if `indices` chooses among them.
inline mamba::Slots read_slots(const View& pool, const View& indices, const View& x) {
  const int64_t batch = x.shape.sizes[0], count = pool.shape.sizes[0];
  require_shape(indices, {batch}, "[B]", {&x});
  if (!indices.present() && count != batch) {
    bad_value(pool.name, " has ", count, " states, but x has ", batch,
              " rows; give one for each, or indices that choose among them");
  }
  return {array_of(indices), count};
}

}  // namespace ssm
}  // namespace gk::api
