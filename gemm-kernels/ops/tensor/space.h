// Tensors that are walked together, each with strides of its own.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/common.h"

namespace gk::tensor {

// A tensor's part in a call. The inputs come first.
inline constexpr int kMostInputs = 4;
enum Slot : int {
  kOut = kMostInputs,  // a result for each element
  kFirst,              // results for each line
  kSecond,
  kPosition,  // no memory: its offset counts the elements of a line
  kSlots,
};

// Where the type is `none`, an input is this number throughout, and a result is not wanted.
struct Elements {
  void* data = nullptr;
  DType type = DType::none;
  double real = 0;
  int64_t integer = 0;

  GK_HOST_DEVICE bool present() const { return type != DType::none; }
  template <class T>
  GK_HOST_DEVICE T number() const {
    return std::is_integral_v<T> ? T(integer) : T(real);
  }
};

struct Offsets {
  int64_t of[kSlots] = {};

  GK_HOST_DEVICE void advance(const Offsets& strides, int64_t steps) {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) of[slot] += strides.of[slot] * steps;
  }
};

struct Axis {
  int64_t size = 1;
  Offsets strides;
};

// The first axis is the fastest. Those past `rank` have size 1, so there is always a first.
struct Space {
  static constexpr int kMostAxes = 16;

  int rank = 0;
  Axis axes[kMostAxes];

  void append(const Axis& axis) {
    if (axis.size != 1) axes[rank++] = axis;
  }

  int64_t count() const {
    int64_t product = 1;
    for (int axis = 0; axis < rank; ++axis) product *= axes[axis].size;
    return product;
  }

  // Puts the axes in the order of one slot's memory, and joins those that every slot walks as one.
  void simplify(int leading_slot);
};

// Orders strides by how far a step goes. A broadcast axis reads nothing new, and comes last.
constexpr uint64_t distance_of(int64_t stride) { return uint64_t(stride) - 1; }

// The type that a call computes in.
enum class Arithmetic { f32, f64, i64 };

constexpr Arithmetic arithmetic_of(DType type) {
  if (type == DType::f64) return Arithmetic::f64;
  const bool is_float = type_row(type).kind == TypeKind::plain_float || is_fp8(type);
  return is_float ? Arithmetic::f32 : Arithmetic::i64;
}

// Calls `visit` with a value of that type.
template <class Visit>
void with_arithmetic(Arithmetic arithmetic, Visit visit) {
  if (arithmetic == Arithmetic::f32) return visit(float());
  if (arithmetic == Arithmetic::f64) return visit(double());
  visit(int64_t());
}

}  // namespace gk::tensor
