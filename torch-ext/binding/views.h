// Torch's tensors as the C ABI's views, and new tensors for copies and scratch memory.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <optional>
#include <stdexcept>
#include <string>

#include "gemm_kernels.h"

namespace gk::binding {

using torch::stable::Tensor;
using MaybeTensor = std::optional<Tensor>;

// Torch turns every C++ exception into a RuntimeError. Python reads the class from the first word.
[[noreturn]] inline void raise(const char* python_class, const std::string& message) {
  throw std::runtime_error(python_class + (": " + message));
}

// A torch type that the core lacks travels as this plus torch's code, and the core refuses it.
inline constexpr gk_dtype kForeignTypes = 1000;

struct TorchType {
  gk_dtype ours;
  int32_t theirs;
};

// The core's types that torch has too.
inline const TorchType kTorchTypes[] = {
    {GK_FLOAT32, aoti_torch_dtype_float32()},
    {GK_FLOAT16, aoti_torch_dtype_float16()},
    {GK_BFLOAT16, aoti_torch_dtype_bfloat16()},
    {GK_FLOAT8_E4M3, aoti_torch_dtype_float8_e4m3fn()},
    {GK_FLOAT8_E5M2, aoti_torch_dtype_float8_e5m2()},
    {GK_FLOAT8_E8M0, torch_dtype_float8_e8m0fnu()},
    {GK_INT32, aoti_torch_dtype_int32()},
    {GK_INT64, aoti_torch_dtype_int64()},
    {GK_INT8, aoti_torch_dtype_int8()},
    {GK_UINT8, aoti_torch_dtype_uint8()},
    {GK_FLOAT64, aoti_torch_dtype_float64()},
    {GK_INT16, aoti_torch_dtype_int16()},
    {GK_BOOL, aoti_torch_dtype_bool()},
};

inline gk_dtype our_type(int32_t theirs) {
  for (const TorchType& type : kTorchTypes) {
    if (type.theirs == theirs) return type.ours;
  }
  return kForeignTypes + theirs;
}

inline int32_t torch_type(gk_dtype ours) {
  for (const TorchType& type : kTorchTypes) {
    if (type.ours == ours) return type.theirs;
  }
  return ours - kForeignTypes;
}

inline const int32_t kTorchStrided = aoti_torch_layout_strided();
inline const int32_t kTorchCpu = aoti_torch_device_type_cpu();
inline const int32_t kTorchCuda = aoti_torch_device_type_cuda();

// Borrows from the tensor, which must outlive it.
class View {
 public:
  View() = default;
  explicit View(const gk_tensor& view) : view_(view) {}
  View(const char* name, const Tensor& tensor) { read(name, tensor.get()); }
  View(const char* name, const MaybeTensor& tensor) {
    if (tensor) read(name, tensor->get());
  }
  View(const char*, Tensor&&) = delete;

  operator const gk_tensor*() const { return view_.struct_size ? &view_ : nullptr; }
  const gk_tensor* operator->() const { return &view_; }

  // Whether all axes but the last can be walked with one stride.
  bool has_even_rows() const {
    int64_t next = -1;
    for (int axis = view_.rank - 2; axis >= 0; --axis) {
      if (view_.sizes[axis] == 1) continue;
      if (next >= 0 && view_.strides[axis] != next) return false;
      next = view_.strides[axis] * view_.sizes[axis];
    }
    return true;
  }

 private:
  void read(const char* name, AtenTensorHandle tensor) {
    bool defined;
    TORCH_ERROR_CODE_CHECK(aoti_torch_is_defined(tensor, &defined));
    if (!defined) raise("TypeError", name + std::string(" is None, but must be a tensor"));
    int32_t layout, type, device_type;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_layout(tensor, &layout));
    if (layout != kTorchStrided) {
      raise("TypeError", name + std::string(" is not a dense tensor; call to_dense() on it"));
    }
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(tensor, &device_type));
    const bool on_cuda = device_type == kTorchCuda;
    if (!on_cuda && device_type != kTorchCpu) {
      raise("ValueError", name + std::string(" must be on the CPU or a CUDA device, and is not"));
    }
    int64_t rank, *sizes, *strides;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_dim(tensor, &rank));
    if (rank > GK_MAX_RANK) {
      raise("ValueError", name + (" has " + std::to_string(rank)) + " axes, but the limit is " +
                              std::to_string(GK_MAX_RANK));
    }
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_sizes(tensor, &sizes));
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_strides(tensor, &strides));
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor, &type));
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_data_ptr(tensor, &view_.data));
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_index(tensor, &view_.device_index));
    view_.struct_size = sizeof view_;
    view_.dtype = our_type(type);
    view_.device_type = on_cuda ? GK_CUDA : GK_CPU;
    view_.rank = rank;
    view_.sizes = sizes;
    view_.strides = strides;
  }

  gk_tensor view_{};
};

// The sizes and strides of a row-major tensor still to be made.
struct Layout {
  int rank;
  int64_t sizes[GK_MAX_RANK], strides[GK_MAX_RANK];

  explicit Layout(int64_t length) : rank(1), sizes{length}, strides{1} {}
  explicit Layout(const View& model) : rank(model->rank) {
    std::copy_n(model->sizes, rank, sizes);
    uint64_t stride = 1;  // may wrap for sizes that torch then refuses
    for (int axis = rank - 1; axis >= 0; --axis) {
      strides[axis] = stride;
      stride *= std::max<int64_t>(sizes[axis], 1);
    }
  }
};

inline Tensor allocate(const Layout& layout, gk_dtype type, const View& neighbour) {
  const int32_t device_type = neighbour->device_type == GK_CUDA ? kTorchCuda : kTorchCpu;
  AtenTensorHandle handle;
  if (aoti_torch_empty_strided(layout.rank, layout.sizes, layout.strides, torch_type(type),
                               device_type, neighbour->device_index,
                               &handle) != AOTI_TORCH_SUCCESS) {
    std::string sizes;
    for (int axis = 0; axis < layout.rank; ++axis) {
      sizes += (axis ? ", " : "") + std::to_string(layout.sizes[axis]);
    }
    raise("OutOfMemoryError",
          "out of memory: torch could not make a tensor of shape [" + sizes + "]");
  }
  return Tensor(handle);
}

// A tensor whose leading axes are rows. The core would take uneven rows in several passes, each of
// which reads all the weights, so a copy is cheaper.
class Rows {
 public:
  template <class Given>
  Rows(const char* name, const Given& tensor, bool may_copy = true) : view_(name, tensor) {
    if (!may_copy || view_.has_even_rows()) return;
    copy_ = allocate(Layout(view_), view_->dtype, view_);
    TORCH_ERROR_CODE_CHECK(aoti_torch_copy_(copy_->get(), MaybeTensor(tensor)->get(), 0));
    view_ = View(name, copy_);
  }

  const View& view() const { return view_; }

 private:
  MaybeTensor copy_;
  View view_;
};

}  // namespace gk::binding
