// A caller's tensor once it has been checked, and the rules that several operations share.
#pragma once

#include <initializer_list>
#include <string>

#include "core/activation.h"
#include "core/formats.h"
#include "gemm_kernels.h"

namespace gk::api {

// A set of element types.
class Types {
 public:
  constexpr Types(DType type) { add(type); }

  // Those whose row of the table passes `test`.
  template <class Test>
  static constexpr Types where(Test test) {
    Types types;
    for (const TypeRow& row : kTypes) {
      if (test(row)) types.add(row.type);
    }
    return types;
  }
  static constexpr Types of(TypeKind kind) {
    return where([kind](const TypeRow& row) { return row.kind == kind; });
  }

  constexpr Types operator|(Types other) const {
    for (int i = 0; i < kWords; ++i) other.words_[i] |= words_[i];
    return other;
  }
  constexpr bool has(DType type) const { return words_[int(type) / 64] >> int(type) % 64 & 1; }

 private:
  static constexpr int kWords = ceil_div(kTypeCount, 64);

  constexpr Types() = default;
  constexpr void add(DType type) { words_[int(type) / 64] |= uint64_t{1} << int(type) % 64; }

  uint64_t words_[kWords] = {};
};

inline constexpr Types kPlainFloats = Types::of(TypeKind::plain_float);
inline constexpr Types kFp8 = Types::of(TypeKind::fp8);
inline constexpr Types kFloats = kPlainFloats | kFp8;
inline constexpr Types kByteIntegers = Types(DType::i8) | DType::u8;
inline constexpr Types kIntegers = Types::of(TypeKind::integer);
inline constexpr Types kPackedWeights =
    Types::where([](const TypeRow& row) { return row.is_packed_weight; });
inline constexpr Types kScaleTypes = kPlainFloats | DType::e8m0;
inline constexpr Types kIndexTypes = Types(DType::i32) | DType::i64;

// No tensor holds or spans more elements, which keeps every sum of byte counts from overflowing.
inline constexpr int64_t kMostElements = int64_t{1} << 48;

constexpr const char* name_of(DType type) { return type_row(type).name; }
constexpr gk_dtype code_of(DType type) { return gk_dtype(type); }

struct Shape {
  int rank = 0;
  int64_t sizes[GK_MAX_RANK];

  Shape() {}
  Shape(std::initializer_list<int64_t> list);

  // Axes are counted from the end. A missing one has size 1.
  int64_t last(int from_end = 0) const { return from_end < rank ? sizes[rank - 1 - from_end] : 1; }
  Shape with_last(int64_t size) const;
  bool operator==(const Shape& other) const;
  std::string text() const;
};

// Any stride serves an axis of size 1. This picks those of a dense matrix, which fast paths expect.
Matrix with_dense_unit_axes(Matrix matrix);

// An absent one has the type `none`.
struct View {
  const char* name = "";
  uintptr_t address = 0;
  DType type = DType::none;
  Shape shape;
  int64_t strides[GK_MAX_RANK];  // 0 along an axis of size 1, and in an empty tensor
  int64_t elements = 0;
  int64_t bytes = 0;  // from the first element to the end of the last

  bool present() const { return type != DType::none; }
  int64_t stride(int from_end) const {
    return from_end < shape.rank ? strides[shape.rank - 1 - from_end] : 0;
  }
  void* at(int64_t offset) const {
    return reinterpret_cast<void*>(address + (offset * size_of(type) >> packing_shift(type)));
  }
  // The last three axes. Of a tensor with more, the first stack.
  Matrix matrix() const;
  // Each row as a matrix of its own: [E, N] becomes [E, 1, N].
  Matrix row_per_batch() const;
};

// Checks the tensors of one call, and that they share a device.
class Reader {
 public:
  View required(const char* name, const gk_tensor* tensor, Types types);
  View optional(const char* name, const gk_tensor* tensor, Types types) {
    if (tensor == nullptr) return View();
    return required(name, tensor, types);
  }

  gk_device_type device_type() const { return device_type_; }
  int device_index() const { return device_index_; }
  const char* first_name() const { return first_name_; }

 private:
  void note_device(const char* name, const gk_tensor& tensor);

  const char* first_name_ = nullptr;
  gk_device_type device_type_ = GK_CPU;
  int device_index_ = 0;
};

// These pass an absent view. `form` spells the axes, as in "[N, K]".
void require_rank(const View& view, int rank, const char* form);
void require_rows(const View& view, const char* form);  // at least one axis
// The message quotes the `sources` of the wanted shape, since the fault may be theirs.
void require_shape(const View& view, const Shape& shape, const char* form,
                   std::initializer_list<const View*> sources);
void require_same_type(const View& view, const View& model);
// A row of that shape, for which a single element may stand.
Matrix one_or_each(const View& view, const Shape& shape, const char* form, const View& source);

Activation read_activation(gk_activation activation);
float read_finite(const char* name, float value);
float read_eps(const char* name, const float* eps);  // of a norm; NULL for 1e-6

}  // namespace gk::api
