#include "abi/overlap.h"

#include <algorithm>
#include <numeric>

#include "abi/message.h"

namespace gk::api {
namespace {

struct Step {
  int64_t stride, size;
};

bool overlaps_itself(const View& view) {
  Step steps[GK_MAX_RANK];  // by rising stride
  int count = 0;
  for (int axis = 0; axis < view.shape.rank; ++axis) {
    const Step step{view.strides[axis], view.shape.sizes[axis]};
    if (step.size == 1) continue;
    if (step.stride == 0) return true;
    int place = count++;
    for (; place > 0 && steps[place - 1].stride > step.stride; --place) {
      steps[place] = steps[place - 1];
    }
    steps[place] = step;
  }
  if (count == 2) {  // exact: two axes first meet at the least common multiple of their strides
    const int64_t unit = std::gcd(steps[0].stride, steps[1].stride);
    return steps[1].stride / unit < steps[0].size && steps[0].stride / unit < steps[1].size;
  }
  int64_t span = 1;
  for (int axis = 0; axis < count; ++axis) {
    if (steps[axis].stride < span) return true;
    span += steps[axis].stride * (steps[axis].size - 1);
  }
  return false;
}

// With memory folded into lines of `pitch` bytes, how many bytes of a line the view reaches over.
uint64_t folded_width(const View& view, uint64_t pitch) {
  uint64_t width = size_of(view.type);
  for (int axis = 0; axis < view.shape.rank; ++axis) {
    width += view.strides[axis] * size_of(view.type) % pitch * (view.shape.sizes[axis] - 1);
  }
  return width;
}

// Whether folding memory at one of `first`'s strides puts the views side by side.
bool interleave(const View& first, const View& second) {
  for (int axis = 0; axis < first.shape.rank; ++axis) {
    const uint64_t pitch = first.strides[axis] * size_of(first.type);
    if (pitch == 0) continue;
    const uint64_t gap = (second.address % pitch + pitch - first.address % pitch) % pitch;
    if (folded_width(first, pitch) <= gap && gap + folded_width(second, pitch) <= pitch)
      return true;
  }
  return false;
}

bool overlap(const View& first, const View& second) {
  if (second.elements == 0 || first.address + first.bytes <= second.address ||
      second.address + second.bytes <= first.address) {
    return false;
  }
  if (is_packed(second.type)) return true;  // whose strides are not bytes to fold at
  return !interleave(first, second) && !interleave(second, first);
}

}  // namespace

bool same_view(const View& first, const View& second) {
  return first.address == second.address && first.type == second.type &&
         first.shape == second.shape &&
         std::equal(first.strides, first.strides + first.shape.rank, second.strides);
}

void require_writable(const View& output, std::initializer_list<const View*> others) {
  if (output.elements == 0) return;
  if (overlaps_itself(output)) {
    Shape strides = output.shape;
    std::copy_n(output.strides, strides.rank, strides.sizes);
    bad_value(output.name, " overlaps itself, with shape ", output.shape.text(), " and strides ",
              strides.text(), "; give each element its own memory, as a contiguous tensor does");
  }
  for (const View* other : others) {
    if (!overlap(output, *other)) continue;
    bad_value(output.name, " overlaps ", other->name, "; give ", output.name, " its own memory");
  }
}

}  // namespace gk::api
