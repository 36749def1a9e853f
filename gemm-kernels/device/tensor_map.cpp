#include "device/tensor_map.h"

#include <cudaTypedefs.h>

#include "core/error.h"
#include "device/runtime.h"

namespace gk::cuda {
namespace {

constexpr size_t kMostAxes = 5;

// Found at run time, so that nothing links against libcuda.
PFN_cuTensorMapEncodeTiled_v12000 map_encoder() {
  static const auto encoder = [] {
    void* function = nullptr;
    cudaDriverEntryPointQueryResult found;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                           cudaEnableDefault, &found),
          "looking for cuTensorMapEncodeTiled");
    if (!function) throw Error(Fault::device, "the CUDA driver is older than 12.0");
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  return encoder;
}

// Copies need only the size. Of the types that the copy engine can add, we use fp32.
CUtensorMapDataType map_type(DType type) {
  switch (size_of(type)) {
    case 1:
      return CU_TENSOR_MAP_DATA_TYPE_UINT8;
    case 2:
      return CU_TENSOR_MAP_DATA_TYPE_UINT16;
    case 4:
      return type == DType::f32 ? CU_TENSOR_MAP_DATA_TYPE_FLOAT32 : CU_TENSOR_MAP_DATA_TYPE_INT32;
    case 8:
      return CU_TENSOR_MAP_DATA_TYPE_INT64;
  }
  throw Error(Fault::unsupported, "a tensor map takes elements of 1, 2, 4 or 8 bytes");
}

}  // namespace

CUtensorMap tensor_map(void* data, DType type, std::initializer_list<MapAxis> axes,
                       CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion) {
  if (axes.size() > kMostAxes) throw Error(Fault::unsupported, "a tensor map has up to 5 axes");
  constexpr cuuint32_t kDense[kMostAxes] = {1, 1, 1, 1, 1};
  cuuint64_t sizes[kMostAxes] = {}, strides[kMostAxes] = {};
  cuuint32_t box[kMostAxes] = {}, rank = 0;
  for (const MapAxis& axis : axes) {
    sizes[rank] = axis.size;
    // An axis of one element may have any stride, but the driver wants a valid one.
    strides[rank] = axis.size == 1 ? 16 : axis.stride * size_of(type);
    box[rank++] = axis.box;
  }
  CUtensorMap map;
  const CUresult status = map_encoder()(&map, map_type(type), rank, data, sizes, strides + 1, box,
                                        kDense, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, promotion,
                                        CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS)
    throw Error(Fault::device,
                "the CUDA driver refused a tensor map, with error " + std::to_string(status));
  return map;
}

CUtensorMap operand_map(const Matrix& matrix, int box_rows) {
  const int bytes = size_of(matrix.type);
  return tensor_map(matrix.data, DType::u8,
                    {{.size = matrix.cols * bytes, .box = kOperandRowBytes},
                     {.size = matrix.rows, .stride = matrix.row_stride * bytes, .box = box_rows},
                     {.size = matrix.batches, .stride = matrix.batch_stride * bytes}},
                    CU_TENSOR_MAP_SWIZZLE_128B);
}

CUtensorMap codes_map(const Matrix& bytes, int box_rows, int box_bytes) {
  return tensor_map(bytes.data, DType::u8,
                    {{.size = bytes.cols, .box = box_bytes},
                     {.size = bytes.rows, .stride = bytes.row_stride, .box = box_rows},
                     {.size = bytes.batches, .stride = bytes.batch_stride}},
                    box_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_128B,
                    CU_TENSOR_MAP_L2_PROMOTION_L2_128B);
}

// The copy engine drops what lies past the end of an axis. So the first two axes span one box, and
// two more move that window until it ends where the corner does.
CUtensorMap corner_map(const Matrix& matrix) {
  constexpr int kRows = 64;
  const int bytes = size_of(matrix.type);
  const int64_t row_bytes = matrix.rows > 1 ? matrix.row_stride * bytes : 16;
  const uintptr_t origin =
      reinterpret_cast<uintptr_t>(matrix.data) - kRows * row_bytes - kOperandRowBytes;
  return tensor_map(reinterpret_cast<void*>(origin), DType::u8,
                    {{.size = kOperandRowBytes, .box = kOperandRowBytes},
                     {.size = kRows, .stride = row_bytes, .box = kRows},
                     {.size = matrix.cols * bytes / 16 + 1, .stride = 16},
                     {.size = matrix.rows + 1, .stride = row_bytes},
                     {.size = matrix.batches, .stride = matrix.batch_stride * bytes}},
                    CU_TENSOR_MAP_SWIZZLE_128B);
}

}  // namespace gk::cuda
