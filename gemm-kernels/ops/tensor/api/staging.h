// Gives a library the dense tensors that it wants, through the workspace where a view is not one.
#pragma once

#include "ops/tensor/api/frame.h"
#include "ops/tensor/libraries.h"

namespace gk::api::toolkit {

enum class Order { row_major, column_major, channels_last };

bool is_dense(const View& view, Order order);

// The libraries count in 32 bits.
void require_small(const View& view, int64_t elements, const char* library);

// Absent and empty views pass through all of these.
class Staging {
 public:
  Staging(Order order, Call& call) : order_(order), call_(call) {}

  View scratch_like(const View& view) const;
  View copy_of(const View& view) const;
  // The view itself if it will do. Otherwise a copy, or scratch to be copied from.
  View to_read(const View& view) const { return will_do(view) ? view : copy_of(view); }
  View to_write(const View& view) const { return will_do(view) ? view : scratch_like(view); }

  void copy(const View& from, const View& to) const;
  void fill(const View& view, int value) const;
  // `frame` holds the operands.
  void compute(Op op, int operands, Frame frame, const View& out) const;

 private:
  bool will_do(const View& view) const { return is_dense(view, order_) && view.address % 16 == 0; }

  Order order_;
  Call& call_;
};

}  // namespace gk::api::toolkit
