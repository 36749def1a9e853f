// Back ends take matrices, and callers pass tensors with any leading axes. Those axes are merged
// into rows as far as the strides allow, which usually leaves one slice; the rest are looped over.
#pragma once

#include <initializer_list>

#include "abi/operand.h"
#include "core/call.h"

namespace gk::api {

class Slices {
 public:
  // `views` and the data of `scaled`, if given, have the same sizes but for the last. Absent views
  // are allowed. With `use_batches`, one axis that cannot merge becomes the matrices' batch.
  Slices(std::initializer_list<const View*> views, const OperandView* scaled,
         bool use_batches = false);

  // Calls `solve(slice)` for each. They run one after another, so they share scratch memory.
  template <class Solve>
  void for_each(Call& call, Solve solve) const {
    const size_t start = call.workspace_used;
    size_t most = start;
    for (int64_t slice = 0; slice < count_; ++slice) {
      call.workspace_used = start;
      solve(slice);
      most = larger(most, call.workspace_used);
    }
    call.workspace_used = most;
  }

  Matrix matrix(const View& view, int64_t slice) const;  // of one of `views`
  Operand operand(int64_t slice) const;                  // of `scaled`

 private:
  static constexpr int kMostViews = 6;

  struct Axis {
    int64_t size;
    int64_t strides[kMostViews];
  };

  Axis axis_at(int from_end) const;
  bool continues(const Axis& inner, const Axis& outer, int scale_shift) const;
  void add(const Axis& axis);
  int64_t offset(int view, int64_t slice) const;

  const OperandView* scaled_;
  const View* views_[kMostViews];
  int view_count_ = 0;
  int scale_index_ = -1;
  int row_shift_ = 0;  // of the scale along `rows_`
  Axis rows_;
  Axis batches_{1, {}};
  Axis loops_[GK_MAX_RANK];
  int loop_count_ = 0;
  int64_t count_ = 1;
};

}  // namespace gk::api
