#include "abi/view.h"

#include <algorithm>
#include <cmath>

#include "abi/sized_struct.h"

namespace gk::api {
namespace {

std::string list_of(Types types) {
  std::string list;
  auto left = std::ranges::count_if(kTypes, [&](const auto& row) { return types.has(row.type); });
  for (const TypeRow& row : kTypes) {
    if (!types.has(row.type)) continue;
    --left;
    list += text(row.name, left > 1 ? ", " : left == 1 ? " or " : "");
  }
  return list;
}

DType read_type(const char* name, gk_dtype code, Types types) {
  const bool known = code > 0 && code < kTypeCount;
  if (known && types.has(DType(code))) return DType(code);
  bad_type(name, " has dtype ", known ? name_of(DType(code)) : text("#", code), ", but must be ",
           list_of(types));
}

std::string device_text(gk_device_type type, int index) {
  return type == GK_CPU ? "cpu" : text("cuda:", index);
}

void read_shape(const gk_tensor& tensor, View& view) {
  if (tensor.rank < 0 || tensor.rank > GK_MAX_RANK) {
    bad_value(view.name, " has rank ", tensor.rank, ", but must have 0 to ", int{GK_MAX_RANK},
              " axes");
  }
  if (tensor.rank > 0 && tensor.sizes == nullptr) {
    bad_value(view.name, " has NULL sizes, but its rank is ", tensor.rank);
  }
  view.shape.rank = tensor.rank;
  std::copy_n(tensor.sizes, tensor.rank, view.shape.sizes);

  int64_t product = 1;  // leaves out zeros, so that the other sizes of an empty tensor are bounded
  bool empty = false;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    const int64_t size = tensor.sizes[axis];
    if (size < 0)
      bad_value(view.name, " has shape ", view.shape.text(), "; sizes must be 0 or more");
    empty |= size == 0;
    if (__builtin_mul_overflow(product, larger<int64_t>(size, 1), &product) ||
        product > kMostElements) {
      bad_value(view.name, " has shape ", view.shape.text(), "; the limit is 2^48 elements");
    }
  }
  view.elements = empty ? 0 : product;
}

void read_strides(const gk_tensor& tensor, View& view) {
  const int64_t per_byte = 1 << packing_shift(view.type);
  int64_t dense_stride = 1, span = 1;
  for (int axis = tensor.rank - 1; axis >= 0; --axis) {
    const int64_t size = tensor.sizes[axis];
    const int64_t stride = tensor.strides ? tensor.strides[axis] : dense_stride;
    dense_stride *= size;
    view.strides[axis] = 0;
    if (size == 1 || view.elements == 0) continue;

    int64_t reach;
    if (stride < 0 || __builtin_mul_overflow(size - 1, stride, &reach) ||
        reach > kMostElements - span) {
      bad_value(view.name, " has stride ", stride, " along axis ", axis,
                "; strides must be 0 or more, and span at most 2^48 elements");
    }
    if (axis < tensor.rank - 2 && (stride & (per_byte - 1)) != 0) {
      bad_value(view.name, " has stride ", stride, " along axis ", axis, ", but each matrix of ",
                name_of(view.type), " must start at a byte; make it a multiple of ", per_byte);
    }
    view.strides[axis] = stride;
    span += reach;
  }
  const int64_t bytes = (span * size_of(view.type) + per_byte - 1) >> packing_shift(view.type);
  view.bytes = view.elements == 0 ? 0 : bytes;
}

void read_address(const gk_tensor& tensor, View& view) {
  view.address = reinterpret_cast<uintptr_t>(tensor.data);
  if (view.elements == 0) return;
  if (view.address == 0) {
    bad_value(view.name, " has NULL data, but its shape ", view.shape.text(), " is not empty");
  }
  if ((view.address & (size_of(view.type) - 1)) != 0) {
    bad_value(view.name, " starts at an address that is not a multiple of its element's size, ",
              size_of(view.type));
  }
  if (view.address > UINTPTR_MAX - view.bytes) {
    bad_value(view.name, " spans ", view.bytes, " bytes, which runs past the last address");
  }
}

[[noreturn]] void bad_shape(const View& view, const std::string& wanted) {
  bad_value(view.name, " has shape ", view.shape.text(), ", but must be ", wanted);
}

}  // namespace

Shape::Shape(std::initializer_list<int64_t> list) {
  for (const int64_t size : list) sizes[rank++] = size;
}

Shape Shape::with_last(int64_t size) const {
  Shape shape = *this;
  shape.sizes[rank - 1] = size;
  return shape;
}

bool Shape::operator==(const Shape& other) const {
  return std::equal(sizes, sizes + rank, other.sizes, other.sizes + other.rank);
}

std::string Shape::text() const {
  std::string list;
  for (int axis = 0; axis < rank; ++axis) list += api::text(axis ? ", " : "", sizes[axis]);
  return "[" + list + "]";
}

Matrix with_dense_unit_axes(Matrix matrix) {
  constexpr int64_t kAligned = 16;  // elements, so at least the 16 bytes that the copy engine needs
  if (matrix.cols <= 1) matrix.col_stride = 1;
  if (matrix.rows <= 1) matrix.row_stride = round_up(matrix.cols * matrix.col_stride, kAligned);
  return matrix;
}

Matrix View::matrix() const {
  if (!present()) return {};
  return with_dense_unit_axes(
      {at(0), type, shape.last(2), shape.last(1), shape.last(0), stride(2), stride(1), stride(0)});
}

Matrix View::row_per_batch() const {
  if (!present()) return {};
  return with_dense_unit_axes(
      {at(0), type, shape.last(1), 1, shape.last(0), stride(1), 0, stride(0)});
}

View Reader::required(const char* name, const gk_tensor* given, Types types) {
  const gk_tensor tensor = read_struct(name, given);
  View view;
  view.name = name;
  view.type = read_type(name, tensor.dtype, types);
  note_device(name, tensor);
  read_shape(tensor, view);
  read_strides(tensor, view);
  read_address(tensor, view);
  return view;
}

void Reader::note_device(const char* name, const gk_tensor& tensor) {
  const gk_device_type type = tensor.device_type;
  if (type != GK_CPU && type != GK_CUDA) {
    bad_value(name, " has device type ", type, ", but must be on the CPU or a CUDA device");
  }
  const int index = type == GK_CUDA ? tensor.device_index : 0;
  if (index < 0) bad_value(name, " has device index ", index, ", but it must be 0 or more");
  if (first_name_ == nullptr) {
    first_name_ = name;
    device_type_ = type;
    device_index_ = index;
  } else if (type != device_type_ || index != device_index_) {
    bad_value(name, " is on ", device_text(type, index), ", but ", first_name_, " is on ",
              device_text(device_type_, device_index_), "; put all tensors on one device");
  }
}

void require_rank(const View& view, int rank, const char* form) {
  if (view.present() && view.shape.rank != rank) bad_shape(view, form);
}

void require_rows(const View& view, const char* form) {
  if (view.present() && view.shape.rank == 0) bad_shape(view, form);
}

void require_shape(const View& view, const Shape& shape, const char* form,
                   std::initializer_list<const View*> sources) {
  if (!view.present() || view.shape == shape) return;
  std::string wanted = text(form, " = ", shape.text());
  const char* link = ", since ";
  for (const View* source : sources) {
    wanted += text(link, source->name, " has shape ", source->shape.text());
    link = " and ";
  }
  bad_shape(view, wanted);
}

void require_same_type(const View& view, const View& model) {
  if (!view.present() || view.type == model.type) return;
  bad_type(view.name, " has dtype ", name_of(view.type), ", but must be ", name_of(model.type),
           " like ", model.name);
}

Matrix one_or_each(const View& view, const Shape& shape, const char* form, const View& source) {
  if (view.elements != 1) require_shape(view, shape, form, {&source});
  Matrix row = view.matrix();
  if (view.elements == 1) row.col_stride = 0;
  return row;
}

float read_finite(const char* name, float value) {
  if (!std::isfinite(value)) bad_value(name, " is ", value, ", but must be finite");
  return value;
}

float read_eps(const char* name, const float* eps) {
  if (eps && (!std::isfinite(*eps) || *eps < 0.0f)) {
    bad_value(name, " is ", *eps, ", but must be finite and not negative");
  }
  return eps ? *eps : 1e-6f;
}

Activation read_activation(gk_activation activation) {
  switch (activation) {
    case GK_NO_ACTIVATION:
      return Activation::none;
    case GK_RELU:
      return Activation::relu;
    case GK_GELU:
      return Activation::gelu;
    case GK_GELU_TANH:
      return Activation::gelu_tanh;
    case GK_SILU:
      return Activation::silu;
    case GK_RELU2:
      return Activation::relu2;
    default:
      bad_value("activation is ", activation,
                ", but must be 0, GK_RELU, GK_GELU, GK_GELU_TANH, GK_SILU or GK_RELU2");
  }
}

}  // namespace gk::api
