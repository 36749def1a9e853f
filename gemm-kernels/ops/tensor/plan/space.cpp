#include "ops/tensor/space.h"

#include <algorithm>

namespace gk::tensor {
namespace {

bool continues(const Axis& inner, const Axis& outer) {
  for (int slot = 0; slot < kSlots; ++slot) {
    if (outer.strides.of[slot] != inner.strides.of[slot] * inner.size) return false;
  }
  return true;
}

}  // namespace

void Space::simplify(int leading_slot) {
  const auto is_faster = [&](const Axis& a, const Axis& b) {
    return distance_of(a.strides.of[leading_slot]) < distance_of(b.strides.of[leading_slot]);
  };
  for (Axis* next = axes; next < axes + rank; ++next) {  // stable, and allocates nothing
    std::rotate(std::upper_bound(axes, next, *next, is_faster), next, next + 1);
  }
  int joined = 0;
  for (int axis = 0; axis < rank; ++axis) {
    if (joined > 0 && continues(axes[joined - 1], axes[axis])) {
      axes[joined - 1].size *= axes[axis].size;
    } else {
      axes[joined++] = axes[axis];
    }
  }
  std::fill(axes + joined, axes + rank, Axis());
  rank = joined;
}

}  // namespace gk::tensor
