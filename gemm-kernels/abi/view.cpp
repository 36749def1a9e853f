#include "abi/view.h"

#include <algorithm>
#include <iterator>

#include "abi/sized_struct.h"

namespace gk::api {
namespace {

struct TypeEntry {
  gk_dtype code;
  DType type;
  const char* name;
};

constexpr TypeEntry kTypes[] = {
    {GK_FLOAT32, DType::f32, "float32"},
    {GK_FLOAT16, DType::f16, "float16"},
    {GK_BFLOAT16, DType::bf16, "bfloat16"},
    {GK_FLOAT8_E4M3, DType::e4m3, "float8_e4m3fn"},
    {GK_FLOAT8_E5M2, DType::e5m2, "float8_e5m2"},
    {GK_FLOAT8_E8M0, DType::e8m0, "float8_e8m0fnu"},
    {GK_INT32, DType::i32, "int32"},
    {GK_INT64, DType::i64, "int64"},
    {GK_INT8, DType::i8, "int8"},
    {GK_UINT8, DType::u8, "uint8"},
    {GK_INT4, DType::i4, "int4"},
    {GK_UINT4, DType::u4, "uint4"},
    {GK_BINARY, DType::b1, "binary"},
    {GK_NF4, DType::nf4, "nf4"},
    {GK_FLOAT4_E2M1, DType::e2m1, "mxfp4"},
};

std::string list_of(Types types) {
  std::string list;
  int left = __builtin_popcount(types.bits);
  for (const TypeEntry& entry : kTypes) {
    if (!types.has(entry.type)) continue;
    --left;
    list += text(entry.name, left > 1 ? ", " : left == 1 ? " or " : "");
  }
  return list;
}

DType read_type(const char* name, gk_dtype code, Types types) {
  const auto* entry = std::find_if(std::begin(kTypes), std::end(kTypes),
                                   [code](const TypeEntry& known) { return known.code == code; });
  const bool known = entry != std::end(kTypes);
  if (known && types.has(entry->type)) return entry->type;
  bad_type(name, " has dtype ", known ? entry->name : text("#", code), ", but must be ",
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

const char* name_of(DType type) {
  for (const TypeEntry& entry : kTypes) {
    if (entry.type == type) return entry.name;
  }
  return "none";
}

gk_dtype code_of(DType type) {
  for (const TypeEntry& entry : kTypes) {
    if (entry.type == type) return entry.code;
  }
  return 0;
}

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
    default:
      bad_value("activation is ", activation,
                ", but must be 0, GK_RELU, GK_GELU, GK_GELU_TANH or GK_SILU");
  }
}

}  // namespace gk::api
